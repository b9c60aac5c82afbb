"""What a recipe learns from: a reward source, or, in the two distillation baselines, a teacher."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rewardhub.credit.base import Floats
from rewardhub.errors import InputError
from rewardhub.models.loading import best_device, load_network, load_tokenizer
from rewardhub.rewards.source import RewardedGroup, Rewards, RewardSource
from rewardhub.rollout.policy import Policy
from rewardhub.rollout.sampler import Sample
from rewardhub.rpc.client import Client
from rewardhub.server import connect
from rewardhub.train.logprobs import Logprobs
from rewardhub.train.recipe import Recipe
from rewardhub.types import Group, Kind, Usage

_LOWEST_LOGPROB = -10.0


@contextmanager
def reward_client(recipe: Recipe) -> Iterator[Client]:
    reward = recipe.reward
    waits = {"timeout": reward.timeout, "patience": reward.patience}
    with connect(reward.server, reward.server_config(), recipe.scorer_names, **waits) as client:
        yield client


def reward(source: RewardSource, problems: Sequence[Group], groups: Sequence[Sequence[Sample]]) -> Rewards:
    return source(problems, [[s.response for s in g] for g in groups], [[s.truncated for s in g] for g in groups])


class Signal:
    """Under distillation the verifier still runs, for the metrics, and its advantages are replaced."""

    def __init__(self, client: Client, policy: Policy, recipe: Recipe) -> None:
        self._policy, self._recipe = policy, recipe
        self.source = _reward_source(client, policy, recipe)
        self._teacher = _load_teacher(recipe.reward.teacher, policy, recipe) if recipe.reward.teacher else None
        self._student = self._teacher and Logprobs(policy.model)

    def __call__(self, problems: Sequence[Group], groups: Sequence[Sequence[Sample]]) -> Rewards:
        return self.taught(reward(self.source, problems, groups), groups)

    def taught(self, rewards: Rewards, groups: Sequence[Sequence[Sample]]) -> Rewards:
        """The source's rewards, or under distillation the teacher's in their place."""
        if not self._recipe.reward.distils:
            return rewards
        started = time.monotonic()
        distilled = [self._distil(*pair) for pair in zip(rewards.groups, groups, strict=True)]
        return Rewards(distilled, rewards.seconds + time.monotonic() - started)

    def _distil(self, rewarded: RewardedGroup, samples: Sequence[Sample]) -> RewardedGroup:
        if not (self._teacher and self._student):  # supervised: an advantage of 1 gives the gradient of cross-entropy
            return replace(rewarded, advantages=[np.ones(len(sample.response)) for sample in samples])
        taught = self._logprobs(self._teacher, samples, temperature=1.0)
        own = self._logprobs(self._student, samples, self._recipe.sampling.temperature)
        usage = Usage(len(samples), sum(len(sample.prompt) + len(sample.response) for sample in samples))
        advantages = [teacher - student for teacher, student in zip(taught, own, strict=True)]
        return replace(rewarded, advantages=advantages, results=replace(rewarded.results, usage=usage))

    @torch.no_grad()
    def _logprobs(self, model: Logprobs, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        settings, device = self._recipe.train, self._policy.model.device
        model, size = model.to(device), settings.micro_batch_size
        with settings.autocast(device):
            parts = [model(samples[start : start + size], temperature) for start in range(0, len(samples), size)]
        joined = torch.cat(parts).clamp(min=_LOWEST_LOGPROB).cpu().double()
        return [row.numpy() for row in joined.split([len(sample.response) for sample in samples])]


def _reward_source(client: Client, policy: Policy, recipe: Recipe) -> RewardSource:
    settings, is_prefix = recipe.reward, recipe.sampling.prefix
    source = RewardSource(
        client,
        policy.tokenizer,
        settings.scorer_name,
        "outcome" if settings.distils else settings.rule,
        options=settings.options,
        verifier=None if is_prefix else settings.verifier_name,
        splitter=settings.splitter,
        aggregation=settings.aggregation,
        reproducible=best_device() == "cpu",  # there a seed alone decides a run; a GPU's sums vary anyway
    )
    scorer = source.scorer
    if is_prefix and (scorer.is_verifier or scorer.kind == Kind.FIRST_MISTAKE):
        raise InputError(f"{scorer.name} counts a rollout that is cut off as wrong, so it cannot score prefixes")
    if scorer.needs_group:
        source.check_group_size(recipe.sampling.group_size, "sampling.group_size")
    return source


def _load_teacher(name: str, policy: Policy, recipe: Recipe) -> Logprobs:
    if not policy.tokenizer.get_vocab().items() <= load_tokenizer(name).get_vocab().items():
        raise InputError(f"reward.teacher: {name} reads the policy's token ids, so it needs the policy's tokenizer")
    return Logprobs(load_network(AutoModelForCausalLM, name, recipe.train.dtype))
