"""What each reward source cost, and when a trained PRM pays for itself against a judge."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rewardhub.experiment.recipe import Arm, Experiment, Price
from rewardhub.rewards.settings import DISTILL
from rewardhub.runs.folder import FinishedRun
from rewardhub.types import Kind

_TOTALS = (
    *("scorer_calls", "scorer_prompt_tokens", "scorer_completion_tokens"),
    *("scorer_cached_calls", "scorer_cached_prompt_tokens", "scorer_cached_completion_tokens"),
    *("reward_seconds", "seconds", "generated_tokens"),
)


def cost_of_a_run(arm: Arm, runs: Sequence[FinishedRun], price: Price | None) -> dict[str, float]:
    """The mean over seeds. Money counts other runs' work too, or an arm would look cheap for running second."""
    cost = {name: fmean(sum(row.get(name, 0) for row in run.metrics) for run in runs) for name in _TOTALS}
    group_size = 1 if arm.recipe.reward.rule == DISTILL else arm.recipe.sampling.group_size
    cost["rollouts"] = arm.recipe.train.steps * arm.recipe.sampling.problems * group_size
    borrows = _borrows(arm, cost)
    if price and not (price.hour and borrows):  # how long that work took is not known
        prompt, completion = (
            _with_cached(cost, name) if borrows else cost[f"scorer_{name}"]
            for name in ("prompt_tokens", "completion_tokens")
        )
        cost["money"] = price.of(prompt, completion) + price.hour * cost["reward_seconds"] / 3600
    return cost


def _borrows(arm: Arm, cost: Mapping[str, float]) -> bool:
    """With scorers of its own and no cache, a run reuses only references that it has paid for already."""
    reused = cost["scorer_cached_calls"] or cost["scorer_cached_prompt_tokens"]
    return bool(reused and (arm.recipe.reward.server or arm.recipe.reward.cache))


def _with_cached(cost: Mapping[str, float], name: str) -> float:
    return cost[f"scorer_{name}"] + cost[f"scorer_cached_{name}"]


def break_even(training: float, judge_per_rollout: float, prm_per_rollout: float) -> float | None:
    """The rollouts after which the PRM is cheaper, if ever. The judge's figure is net of the groups that it skips."""
    saving = judge_per_rollout - prm_per_rollout
    return training / saving if saving > 0 else None


def break_evens(experiment: Experiment, arms: Mapping[str, Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """For the first arm of each PRM against that of each LLM judge, in money where it is priced, or else in seconds."""
    first = {experiment.arms[name].source: name for name in reversed(list(arms))}
    called = [name for name in arms if name in first.values() and _with_cached(arms[name]["cost"], "calls")]
    for prm in (name for name in called if arms[name]["scorer"]["kind"] == Kind.STEP_SCORES):
        for judge in (name for name in called if arms[name]["scorer"]["kind"] == Kind.FIRST_MISTAKE):
            costs = [arms[name]["cost"] for name in (judge, prm)]
            price = experiment.prices.get(experiment.arms[prm].source)
            training: float | None
            if price and price.training is not None and all("money" in cost for cost in costs):
                unit, training = "money", price.training
            else:
                is_timed = not any(_borrows(experiment.arms[name], arms[name]["cost"]) for name in (judge, prm))
                unit, training = "reward_seconds", _training_seconds(arms[prm]) if is_timed else None
            rollouts = None if training is None else break_even(training, *(c[unit] / c["rollouts"] for c in costs))
            yield {"prm": prm, "judge": judge, "unit": unit, "training": training, "rollouts": rollouts}


def _training_seconds(arm: Mapping[str, Any]) -> float | None:
    """From the PRM's own folder, if that is on this machine."""
    summary = Path(arm["scorer_settings"].get("model") or arm["scorer"]["model"]) / "summary.json"
    return json.loads(summary.read_text(encoding="utf-8"))["seconds"] if summary.is_file() else None
