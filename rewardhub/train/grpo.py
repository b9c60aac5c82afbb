"""The GRPO loop: sample, score, assign credit, update, log."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from rewardhub.data.problems import digest_of
from rewardhub.data.results import result_to_json
from rewardhub.data.rollouts import FORMAT_FIELD, FORMAT_VERSION
from rewardhub.errors import InputError, RewardHubError
from rewardhub.models.loading import revision_of
from rewardhub.rewards.source import RewardedGroup, Rewards, RewardSource, excess_of_failures
from rewardhub.rollout.policy import Policy
from rewardhub.rpc.client import ServerError
from rewardhub.runs.folder import check_out, run_folder, with_recorded_settings
from rewardhub.train.learner import Learner
from rewardhub.train.optimize import start_accelerator
from rewardhub.train.problems import shuffled_forever, training_and_held_out
from rewardhub.train.recipe import Recipe
from rewardhub.train.rollouts import Rollouts, stop_if_failing
from rewardhub.train.signal import Signal, reward_client
from rewardhub.train.trackers import tracking
from rewardhub.train.vllm_sync import synced_vllm
from rewardhub.train.watch import Watcher, repetition_rate
from rewardhub.types import outcome_of

log = logging.getLogger(__name__)

_PRINTED = ("accuracy", "mean_score", "response_tokens", "truncation_rate", "fallback_rate", "grad_norm", "seconds")
_STEPS_WATCHED = 3  # for failures
_FIRST_GROUPS = 8


def train(recipe: Recipe, out: Path, resume: bool = False) -> list[dict[str, float]]:
    """Run the recipe into the folder `out`, and return its evaluations."""
    recipe = with_recorded_settings(out, recipe, resume)
    if summary := check_out(out, recipe, resume):
        return summary["evaluations"]
    accelerator = start_accelerator(recipe.train.trackers, out)
    if recipe.sampling.problems % (accelerator.num_processes * recipe.train.minibatches):
        raise InputError("sampling.problems must be a multiple of train.minibatches times the number of processes")
    policy = Policy(recipe.policy)
    training, held_out = training_and_held_out(recipe, policy)

    with (
        reward_client(recipe) as client,
        synced_vllm(recipe, policy, training + held_out) as vllm,
        ExitStack() as held,
    ):
        signal = Signal(client, policy, recipe)
        verifier = RewardSource(client, policy.tokenizer, recipe.eval_verifier) if held_out else None
        torch.manual_seed(recipe.seed)  # for LoRA's starting weights
        learner = Learner(accelerator, policy.model, recipe.train, recipe.sampling.temperature)
        if not vllm or recipe.reward.teacher:
            policy.model.to(accelerator.device)  # under ZeRO 3 it is a spare copy, which otherwise stays on the host
        rollouts = Rollouts(accelerator, policy, recipe, vllm)
        provenance = {
            "policy_revision": revision_of(recipe.policy.model),
            "teacher_revision": recipe.reward.teacher and revision_of(recipe.reward.teacher),
            "scorer": asdict(signal.source.scorer),
            "data": {"train": digest_of(training), "eval": digest_of(held_out)},
        }
        folder = held.enter_context(run_folder(out, recipe, accelerator, **provenance))
        done = folder.resume(learner.optimizer)
        warned = {row["warning"] for row in folder.rows("warnings.jsonl")}
        watcher = Watcher(
            len(held_out) * recipe.eval.samples, folder.rows("metrics.jsonl"), folder.rows("eval.jsonl"), warned
        )
        order = islice(shuffled_forever(training, recipe.seed), done * recipe.sampling.problems, None)
        recent: deque[Rewards] = deque(maxlen=_STEPS_WATCHED)

        def save_state(step: int) -> None:
            """Not after a step whose rewards failed, or each --resume would carry the run further into an outage."""
            if not excess_of_failures(list(recent)[-1:], recipe.reward.max_failure_rate):
                folder.save_state(step, learner.optimizer)

        def learn(step: int) -> dict[str, float]:
            started = time.monotonic()
            try:
                samples, mine, everyone = rollouts.for_step(step, list(islice(order, recipe.sampling.problems)), signal)
            except ServerError as error:  # such as a spending cap; the steps before this one are sound
                save_state(step - 1)
                raise RewardHubError(f"{error}. --resume goes on after step {folder.saved_steps()}") from error
            recent.append(everyone)
            if len(recent) == _STEPS_WATCHED or step == recipe.train.steps:
                stop_if_failing(recent, recipe.reward.max_failure_rate)
            measures = learner.learn(samples, [advantages for group in mine.groups for advantages in group.advantages])
            if vllm:
                vllm.check_gap(measures.get("sampler_gap", 0.0), f"in step {step}")
                measures |= vllm.sync(accelerator, learner, out)
            folder.append("rollouts.jsonl", _logged_rows(step, everyone.groups, recipe))
            responses = [ids for group in everyone.groups for ids in group.token_ids]
            cost = {"generated_tokens": sum(map(len, responses)), "seconds": time.monotonic() - started}
            return {"step": step, **everyone.metrics, "repetition_rate": repetition_rate(responses), **measures, **cost}

        if vllm:
            vllm.sync(accelerator, learner, out)  # it may hold an earlier run's weights
        with tracking(accelerator, recipe, out) as track:
            for step in range(done + 1 if done else 0, recipe.train.steps + 1):  # step 0 only evaluates
                is_last = step == recipe.train.steps
                if step:
                    watcher.steps.append(metrics := learn(step))
                    folder.append("metrics.jsonl", [metrics])
                    track("train", metrics)
                    log.info("step %d/%d: %s", step, recipe.train.steps, _brief(metrics))
                if recipe.train.save_final if is_last else _is_due(step, recipe.train.save_every):
                    folder.save("final" if is_last else f"checkpoints/step-{step}", policy.save)
                if verifier and (not step or is_last or _is_due(step, recipe.eval.every)):
                    measures = rollouts.evaluate(held_out, verifier)
                    # What training has spent; evaluations are left out.
                    spent = {name: sum(row[name] for row in watcher.steps) for name in ("generated_tokens", "seconds")}
                    watcher.evaluations.append(evaluation := {"step": step, **measures, **spent})
                    folder.append("eval.jsonl", [evaluation])
                    track("eval", evaluation)
                    log.info("step %d, held out: %s", step, _brief(measures))
                for name, reason in watcher.new_warnings():
                    log.warning("warning at step %d: %s", step, reason)
                    folder.append("warnings.jsonl", [{"step": step, "warning": name, "reason": reason}])
                if not is_last and _is_due(step, recipe.train.save_every):
                    save_state(step)
        folder.finish({"evaluations": watcher.evaluations})
    return watcher.evaluations


def _logged_rows(step: int, groups: Sequence[RewardedGroup], recipe: Recipe) -> Iterator[dict[str, Any]]:
    """In the form of a rollouts file, and first the groups that had something to teach."""
    count = recipe.train.logged_groups
    if step == 1 and count:
        # All arms of an experiment sample these same rollouts, so its report sets them side by side.
        logged = groups[: max(count, _FIRST_GROUPS)]
    else:
        logged = sorted(groups, key=lambda group: group.is_flat)[:count]
    for rewarded in logged:
        group = rewarded.group
        rollouts = [
            {
                "response": rollout.response,
                "token_ids": rewarded.token_ids[index],
                "truncated": rollout.truncated,
                "correct": outcome_of(rewarded.checks[index]) if rewarded.checks else None,
                "scores": {recipe.reward.scorer_name: result_to_json(rewarded.results[index])},
                "advantages": rewarded.advantages[index].tolist(),
            }
            for index, rollout in enumerate(group.rollouts)
        ]
        yield {"step": step, **asdict(group), "rollouts": rollouts, FORMAT_FIELD: FORMAT_VERSION}


def _is_due(step: int, every: int) -> bool:
    return step > 0 and every > 0 and step % every == 0


def _brief(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {metrics[name]:.3g}" for name in _PRINTED if name in metrics)
