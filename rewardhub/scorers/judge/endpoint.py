"""Requests to an OpenAI-compatible chat endpoint."""

import asyncio
import logging
import os
import re
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import openai

from rewardhub.errors import ScorerStopped
from rewardhub.scorers.judge.prompts import Messages
from rewardhub.scorers.judge.settings import JudgeSettings
from rewardhub.scorers.judge.verdict import is_one_object
from rewardhub.types import Abstention, Reason, Usage

log = logging.getLogger(__name__)

_OVERFLOW = re.compile(r"context.(?:length|window|size)|maximum model length|too long", re.IGNORECASE)
_BAD_KEY = re.compile(r"api.?key", re.IGNORECASE)
_FAILURES_IN_A_ROW = 8
_SECONDS_TO_FORGET = 60  # or a server that gets no calls while it is unhealthy would stay so
_NO_SCHEMAS = re.compile(r"response_format|schema|structured.output|grammar", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_off: bool
    usage: Usage


class Endpoint:
    def __init__(self, config: JudgeSettings) -> None:
        self._config, self._constrains = config, config.constrain_output
        self._slots = asyncio.Semaphore(config.concurrency)
        self._key = os.environ.get(config.api_key_env, "").strip()
        self._spent = 0.0
        self._failed_at: deque[float] = deque(maxlen=_FAILURES_IN_A_ROW)
        # The client retries by itself, backing off and honouring Retry-After.
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.timeout, max_retries=config.retries
        )

    async def ask(
        self, messages: Messages, schema: dict[str, Any] | None = None, attempt: int = 0
    ) -> Reply | Abstention:
        async with self._slots:
            schema = schema if self._constrains else None
            try:
                reply = await self._request(messages, schema, attempt)
                self._failed_at.clear()
                return reply
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if _OVERFLOW.search(error.message):
                    return Abstention(Reason.OVERLONG, self._describe(error))
                if schema is None or not _NO_SCHEMAS.search(error.message):
                    return self._failure(error)
                if self._constrains:
                    log.warning("the judge's endpoint refuses JSON schemas, so its output is only validated")
                self._constrains = False
            except (openai.OpenAIError, ValueError, AttributeError, TypeError, LookupError) as error:
                return self._failure(error)  # the client does not validate a reply's shape
        return await self.ask(messages, None, attempt)

    async def probe(self) -> str | None:
        """Asks for nothing that costs money, and so also goes by how the last requests ended."""
        failed_at = self._failed_at
        if len(failed_at) == failed_at.maxlen and time.monotonic() - failed_at[-1] < _SECONDS_TO_FORGET:
            return f"the last {len(failed_at)} requests to {self._config.url} failed"
        try:
            await self._client.with_options(max_retries=0).get("/models", cast_to=object)
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            if status in (None, 401, 502, 503, 504):
                return f"{self._config.url} gives {status or 'no answer'}"
        return None

    async def close(self) -> None:
        await self._client.close()

    async def _request(self, messages: Messages, schema: dict[str, Any] | None, attempt: int) -> Reply:
        config = self._config
        if config.spending_cap and self._spent >= config.spending_cap:
            raise ScorerStopped(
                f"{config.model} has cost {self._spent:.4g}, and spending_cap is {config.spending_cap:g}"
            )
        options: dict[str, Any] = {
            "messages": messages,
            "temperature": config.temperature,
            "max_completion_tokens": config.max_tokens,
            "seed": None if config.seed is None else config.seed + attempt,  # a retry must be a new sample
            "response_format": schema
            and {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": schema}},
        }
        completion = await self._client.chat.completions.create(
            model=config.model,
            extra_body=config.extra_body,
            **{name: value for name, value in options.items() if value is not None},
        )
        if not getattr(completion, "choices", None) or not getattr(completion.choices[0], "message", None):
            raise ValueError("the reply is not a chat completion")
        choice, used = completion.choices[0], completion.usage
        if config.spending_cap and not used:
            raise ScorerStopped(f"{config.url} reports no token counts, so spending_cap cannot be kept")
        usage = Usage(1, used.prompt_tokens or 0, used.completion_tokens or 0) if used else Usage(1)
        self._spent += config.price.of(usage.prompt_tokens, usage.completion_tokens)
        if choice.finish_reason in ("abort", "error"):
            raise ValueError(f"the endpoint ended its reply with {choice.finish_reason}")
        # vLLM's reasoning parsers sometimes file the whole constrained reply under reasoning.
        thoughts = (
            getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None) or ""
        )
        text = choice.message.content or (thoughts if is_one_object(thoughts) else "")
        if not isinstance(text, str):
            raise ValueError("the reply's content is not text")
        return Reply(text, choice.finish_reason == "length", usage)

    def _failure(self, error: Exception) -> Abstention:
        self._failed_at.append(time.monotonic())
        status = getattr(error, "status_code", None)
        if status == 401 or (status in (400, 403) and _BAD_KEY.search(str(error))):  # which may quote part of the key
            state = "refuses the key in" if self._key else "needs a key in"
            raise ScorerStopped(f"{self._config.url} {state} {self._config.api_key_env}") from None
        return Abstention(Reason.SCORER_FAILED, self._describe(error))

    def _describe(self, error: Exception) -> str:
        detail = f"{self._config.url}: {error}"
        return (detail.replace(self._key, "<key>") if self._key else detail)[:500]
