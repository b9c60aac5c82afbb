"""Rollouts from a vLLM server, as token ids."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import httpx
import numpy as np

from rewardhub.errors import InputError, RewardHubError
from rewardhub.rollout.sampler import SampledGroups, Sampler
from rewardhub.rollout.settings import SamplingSettings
from rewardhub.rollout.trajectory import Ending, Trajectory
from rewardhub.rollout.vllm.settings import VllmSettings

# Whatever the model's own defaults are, sample its whole distribution.
_UNFILTERED = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class VllmSampler(Sampler):
    def __init__(self, settings: VllmSettings, end_ids: list[int]) -> None:
        self._url, self._settings, self._end_ids = settings.url, settings, end_ids
        self.version = 0  # of the policy that the server holds
        url = settings.url.rstrip("/").removesuffix("/v1")
        limits = httpx.Limits(max_keepalive_connections=0)  # vLLM may close an idle one just as it is used again
        self._http = httpx.Client(base_url=url, timeout=settings.timeout, limits=limits, trust_env=False)
        self._served = self._call("GET", "/v1/models").json()["data"][0]

    def close(self) -> None:
        self._http.close()

    def sample_groups(self, prompts: Sequence[list[int]], settings: SamplingSettings, seed: int) -> SampledGroups:
        seeds = np.random.default_rng(seed).integers(2**31, size=len(prompts)).tolist()
        requests = ThreadPoolExecutor(self._settings.concurrency)
        try:
            calls = {requests.submit(self._group, p, settings, seeds[index]): index for index, p in enumerate(prompts)}
            yield from ((calls[call], call.result()) for call in as_completed(calls))
        finally:
            requests.shutdown(wait=False, cancel_futures=True)

    def check_window(self, tokens: int) -> None:
        if (self._served.get("max_model_len") or math.inf) < tokens:
            raise InputError(f"a prompt and its response may take {tokens} tokens: raise vLLM's --max-model-len")

    def _group(self, prompt: list[int], settings: SamplingSettings, seed: int) -> list[Trajectory]:
        count, end_ids = settings.group_size if settings.temperature else 1, self._end_ids
        choices = self._complete(
            prompt,
            n=count,
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
            seed=seed if self._settings.seeded else None,
            stop_token_ids=end_ids,
            ignore_eos=True,  # the policy's end tokens, and no others
            logprobs=0,
            return_token_ids=True,
        )
        samples = []
        for choice in sorted(choices, key=lambda choice: choice["index"]):
            ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if not ids or len(logprobs) != len(ids) or (ids[-1] not in end_ids and len(ids) != settings.max_tokens):
                raise RewardHubError(f"{self._url} broke off a response: {choice['finish_reason']}")
            ending = Ending.END_TOKEN if ids[-1] in end_ids else Ending.LENGTH_LIMIT
            samples.append(Trajectory(prompt, ids, ending, logprobs, self.version))
        if len(samples) != count:
            raise RewardHubError(f"{self._url} sent {len(samples)} responses instead of {count}")
        return samples * (settings.group_size // count)  # vLLM refuses to repeat a greedy response

    def _complete(self, prompt: list[int], **options: Any) -> list[dict[str, Any]]:
        request = {"model": self._served["id"], "prompt": prompt, **_UNFILTERED, **options}
        return self._call("POST", "/v1/completions", request).json()["choices"]

    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise RewardHubError(f"no vLLM server answers at {self._url}: {error!r}") from None
        if response.status_code == 404 and not path.startswith("/v1"):
            raise InputError(f"{self._url} cannot reload weights: start vLLM with VLLM_SERVER_DEV_MODE=1")
        if response.is_error:
            raise RewardHubError(f"{self._url}{path} answered {response.status_code}: {response.text[:500]}")
        return response
