"""The policy: its prompts, and sampling from it."""

from collections.abc import Sequence
from pathlib import Path

from transformers import AutoModelForCausalLM, GenerationConfig

from rewardhub.errors import InputError
from rewardhub.models.loading import end_token_ids, load_config, load_network, load_tokenizer, stated_window
from rewardhub.models.lora import merged_weights
from rewardhub.rollout.sampler import LocalSampler, Sample
from rewardhub.rollout.settings import PolicySettings, SamplingSettings
from rewardhub.text import encodable
from rewardhub.types import Group


class PolicyText:
    """A policy without its weights, which is enough where vLLM samples."""

    def __init__(self, settings: PolicySettings) -> None:
        self._settings = settings
        self.tokenizer = load_tokenizer(settings.model)
        self._chats = bool(self.tokenizer.chat_template) if settings.chat is None else settings.chat
        if self._chats and not self.tokenizer.chat_template:
            raise InputError(f"policy.chat: {settings.model} has no chat template")
        if settings.system_prompt and not self._chats:
            raise InputError("policy.system_prompt needs a chat template; put the text in policy.prompt instead")
        config = load_config(settings.model)
        self.window = stated_window(config)

        try:
            generation = GenerationConfig.from_pretrained(settings.model)
        except OSError:  # the file is optional
            generation = GenerationConfig.from_model_config(config)
        self.end_ids = end_token_ids(self.tokenizer, generation)
        if not self.end_ids:
            raise InputError(f"{settings.model} has no end token, so every rollout would be cut at the length limit")

    def prompt_ids(self, problem: str) -> list[int]:
        text = self._settings.prompt.replace("{problem}", encodable(problem))
        if not self._chats:
            return self.tokenizer.encode(text)
        turns = [("system", self._settings.system_prompt), ("user", text)]
        messages = [{"role": role, "content": content} for role, content in turns if content]
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **self._settings.chat_options
        )

    def response_ids(self, text: str) -> list[int]:
        """The ids of a finished response with this text."""
        ids = self.tokenizer.encode(encodable(text), add_special_tokens=False, split_special_tokens=True)
        return [*ids, self.end_ids[0] if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id]

    def worked_solution(self, problem: Group, max_tokens: int) -> Sample:
        ids = self.response_ids(problem.reference or "")
        return Sample(self.prompt_ids(problem.problem), ids, truncated=False).cut(max_tokens)


class Policy(PolicyText):
    def __init__(self, settings: PolicySettings) -> None:
        super().__init__(settings)
        # In evaluation mode throughout: with dropout, the trainer's probabilities would not be the sampler's.
        self.model = load_network(AutoModelForCausalLM, settings.model, "float32")
        self.sampler = LocalSampler(self.model, self.end_ids)

    def sample(self, prompts: Sequence[list[int]], settings: SamplingSettings) -> list[list[Sample]]:
        return self.sampler.sample(prompts, settings)

    def save(self, folder: Path) -> None:
        # transformers refuses to save some of the generation defaults that it loads.
        own, self.model.generation_config = self.model.generation_config, GenerationConfig()
        self.model.save_pretrained(folder, state_dict=merged_weights(self.model))
        self.model.generation_config = own
        own.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)
