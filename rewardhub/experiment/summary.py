"""An experiment's finished runs, summed up as the content of `report.json`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from rewardhub.credit import make_rule
from rewardhub.credit.verdicts import VerdictRule
from rewardhub.experiment.cost import break_evens, cost_of_a_run
from rewardhub.experiment.folder import RunSlot, run_slots
from rewardhub.experiment.recipe import Experiment
from rewardhub.rewards.settings import DISTILL
from rewardhub.runs.folder import FinishedRun
from rewardhub.stats.seeds import mean, paired_differences
from rewardhub.types import Kind

FORMAT_VERSION = 1
DIAGNOSTICS = (
    *("accuracy", "response_tokens", "zero_advantage_rate", "repetition_rate"),
    *("valid_prefix_share", "agreement", "fallback_rate", "mean_pairwise_cosine"),
)
_MOST_POINTS = 50  # on a curve of training metrics
_SHORTFALLS = {
    "fallback_rate": "fell back to the verifier's outcome on {:.0%} of the rollouts that it should have judged",
    "scorer_failure_rate": "lost {:.0%} of its rollouts to failures of the scorer",
    "verifier_failure_rate": "lost {:.0%} of its rollouts to failures of the verifier",
}
_NOTABLE_RATE = 0.02

Runs = dict[str, dict[int, FinishedRun]]  # by arm and seed


def finished_runs(experiment: Experiment, out: Path) -> Runs:
    runs: Runs = {name: {} for name in experiment.arms}
    for slot in run_slots(experiment, out):
        if slot.folder.exists():
            runs[slot.arm][slot.seed] = FinishedRun.read(slot.folder)
    return {name: by_seed for name, by_seed in runs.items() if by_seed}


def summarise(experiment: Experiment, runs: Runs, failures: Mapping[RunSlot, str]) -> dict[str, Any]:
    arms = {name: _arm(experiment, name, by_seed) for name, by_seed in runs.items()}
    for measure in dict.fromkeys(measure for arm in arms.values() for measure in arm["by_seed"]):
        finals = {name: arm["by_seed"].get(measure, {}) for name, arm in arms.items()}
        for name, difference in paired_differences(finals.pop(experiment.baseline, {}), finals).items():
            arms[name]["difference"][measure] = asdict(difference)
    return {
        "format_version": FORMAT_VERSION,
        "baseline": experiment.baseline,
        "shared": experiment.shared.model_dump(mode="json", exclude={"reward", "seed"}),
        "arms": arms,
        "break_even": list(break_evens(experiment, arms)),
        "failures": [{"arm": slot.arm, "seed": slot.seed, "error": error} for slot, error in failures.items()],
        "provenance": _provenance(runs),
        "notes": list(_notes(experiment, runs)),
        "caveat": experiment.caveat,
    }


def _arm(experiment: Experiment, name: str, by_seed: Mapping[int, FinishedRun]) -> dict[str, Any]:
    arm, runs = experiment.arms[name], list(by_seed.values())
    reward = arm.recipe.reward
    measures = [
        m for m in runs[0].evaluations[-1] if "accuracy" in m or m.startswith("pass@") or m == "response_tokens"
    ]
    finals = {m: {seed: run.evaluations[-1][m] for seed, run in by_seed.items()} for m in measures}
    settings = reward.model_dump(mode="json", include={"verifier", "splitter", "aggregation"}, exclude_defaults=True)
    diagnostics = () if reward.rule == DISTILL else DIAGNOSTICS  # it samples nothing in training
    return {
        "source": arm.source,
        "scorer": runs[0].record["scorer"],
        "scorer_settings": arm.scorer_table,
        "server": reward.server,
        "rule": reward.rule,
        "settings": reward.options | settings,
        "differs": arm.differs,
        "seeds": list(by_seed),
        "before": {m: asdict(mean([run.evaluations[0][m] for run in runs])) for m in measures},
        "after": {m: asdict(mean(list(values.values()))) for m, values in finals.items()},
        "by_seed": finals,
        "difference": {},
        "curve": [
            {axis: fmean(row[axis] for row in rows) for axis in ("step", "generated_tokens", "seconds")}
            | asdict(mean([row["accuracy"] for row in rows]))
            for rows in zip(*(run.evaluations for run in runs), strict=True)
        ],
        "diagnostics": {metric: curve for metric in diagnostics if (curve := _training_curve(runs, metric))},
        "cost": cost_of_a_run(arm, runs, experiment.prices.get(arm.source)),
        "warnings": [{"seed": seed, **warning} for seed, run in by_seed.items() for warning in run.warnings],
    }


def _training_curve(runs: Sequence[FinishedRun], metric: str) -> list[dict[str, Any]]:
    steps = len(runs[0].metrics)
    width, points = -(-steps // _MOST_POINTS), []
    for start in range(0, steps, width):
        windows = [[row[metric] for row in run.metrics[start : start + width] if metric in row] for run in runs]
        if any(windows):
            points.append({"step": min(start + width, steps), **asdict(mean([fmean(w) for w in windows if w]))})
    return points


def _provenance(runs: Runs) -> dict[str, list[str]]:
    """Every value that any run recorded; more than one is worth a note."""
    seen: dict[str, dict[str, None]] = {}
    for record in (run.record for by_seed in runs.values() for run in by_seed.values()):
        scorer = record["scorer"]
        facts = {
            "the policy's revision": record["policy_revision"],
            "the training problems": record["data"]["train"],
            "the held-out problems": record["data"]["eval"],
            f"the model of {scorer['name']}": scorer["revision"] or scorer["model"],
            f"the revision of {record['recipe']['reward']['teacher']}": record["teacher_revision"],
            **record["versions"],
        }
        for name, value in facts.items():
            if value:
                seen.setdefault(name, {})[value] = None
    return {name: list(values) for name, values in seen.items()}


def _notes(experiment: Experiment, runs: Runs) -> Iterator[str]:
    """Whatever keeps the comparison from being like for like."""
    for name, values in _provenance(runs).items():
        if len(values) > 1:
            yield f"The runs differ in {name}: {' and '.join(values)}."
    splitters, outcome_sources = set(), set()
    for name, by_seed in runs.items():
        yield from _shortfalls(name, list(by_seed.values()))
        reward, scorer = experiment.arms[name].recipe.reward, next(iter(by_seed.values())).record["scorer"]
        if scorer["splitter"]:
            splitters.add(reward.splitter or scorer["splitter"])
        if not reward.distils and isinstance(rule := make_rule(reward.rule, reward.options), VerdictRule):
            outcome_sources.add((scorer["kind"], rule.needs_outcomes(Kind(scorer["kind"]))))
    if len(splitters) > 1:
        yield f"The arms split rollouts differently ({', '.join(sorted(splitters))}); reward.splitter sets one for all."
    of_prms = {source for kind, source in outcome_sources if kind == Kind.STEP_SCORES}
    of_judges = {source for kind, source in outcome_sources if kind == Kind.FIRST_MISTAKE}
    if of_prms and of_judges and not of_prms & of_judges:
        yield "Under Cliff, the judge and the PRM take outcomes from different places; options.outcome_from sets that."


def _shortfalls(name: str, runs: Sequence[FinishedRun]) -> Iterator[str]:
    """An arm whose scorer often gave nothing is not quite the arm that its name says."""
    training, evaluation = [row for run in runs for row in run.metrics], [r for run in runs for r in run.evaluations]
    for stage, rows in (("training", training), ("evaluation", evaluation)):
        for metric, words in _SHORTFALLS.items():
            if (rate := fmean([row[metric] for row in rows if metric in row] or [0])) >= _NOTABLE_RATE:
                yield f"In {stage}, {name} {words.format(rate)}."
