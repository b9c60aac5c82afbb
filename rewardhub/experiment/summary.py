"""An experiment's finished runs, summed up as the content of `report.json`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from rewardhub.credit import make_rule
from rewardhub.credit.verdicts import VerdictRule
from rewardhub.experiment.cost import break_evens, cost_of_a_run
from rewardhub.experiment.figures import ArmSummary, EvaluationPoint, FailedRun, RunWarning, Summary, TrainingPoint
from rewardhub.experiment.folder import RunSlot, run_slots
from rewardhub.experiment.recipe import Experiment
from rewardhub.runs.folder import FinishedRun
from rewardhub.stats.seeds import Difference, mean, paired_differences
from rewardhub.types import Kind, ScorerInfo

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


def summarise(experiment: Experiment, runs: Runs, failures: Mapping[RunSlot, str]) -> Summary:
    arms = {name: _arm(experiment, name, by_seed) for name, by_seed in runs.items()}
    differences = _differences(arms, experiment.baseline)
    return Summary(
        baseline=experiment.baseline,
        shared=experiment.shared.model_dump(mode="json", exclude={"reward", "seed"}),
        arms={name: replace(arm, difference=differences[name]) for name, arm in arms.items()},
        break_even=list(break_evens(experiment, arms)),
        failures=[FailedRun(slot.arm, slot.seed, error) for slot, error in failures.items()],
        provenance=_provenance(runs),
        notes=list(_notes(experiment, runs)),
        caveat=experiment.caveat,
    )


def _arm(experiment: Experiment, name: str, by_seed: Mapping[int, FinishedRun]) -> ArmSummary:
    """Sum up one arm's runs, without its differences from the baseline."""
    arm, runs = experiment.arms[name], list(by_seed.values())
    reward, scorer = arm.recipe.reward, runs[0].record["scorer"]
    measures = [
        m for m in runs[0].evaluations[-1] if "accuracy" in m or m.startswith("pass@") or m == "response_tokens"
    ]
    finals = {m: {seed: run.evaluations[-1][m] for seed, run in by_seed.items()} for m in measures}
    settings = reward.model_dump(mode="json", include={"verifier", "splitter", "aggregation"}, exclude_defaults=True)
    diagnostics = DIAGNOSTICS if reward.samples_the_policy else ()
    return ArmSummary(
        source=arm.source,
        scorer=ScorerInfo(**scorer | {"kind": Kind(scorer["kind"])}),
        scorer_settings=arm.scorer_table,
        server=reward.server,
        rule=reward.rule,
        settings=reward.options | settings,
        differs=arm.differs,
        seeds=list(by_seed),
        before={m: mean([run.evaluations[0][m] for run in runs]) for m in measures},
        after={m: mean(list(values.values())) for m, values in finals.items()},
        by_seed=finals,
        difference={},
        curve=_evaluation_curve(runs),
        diagnostics={metric: curve for metric in diagnostics if (curve := _training_curve(runs, metric))},
        cost=cost_of_a_run(arm, runs, experiment.prices.get(arm.source)),
        warnings=[
            RunWarning(seed, row["step"], row["warning"], row["reason"])
            for seed, run in by_seed.items()
            for row in run.warnings
        ],
    )


def _differences(arms: Mapping[str, ArmSummary], baseline: str) -> dict[str, dict[str, Difference]]:
    """Return each arm's differences from the baseline after training, by measure."""
    differences: dict[str, dict[str, Difference]] = {name: {} for name in arms}
    for measure in dict.fromkeys(measure for arm in arms.values() for measure in arm.by_seed):
        finals = {name: arm.by_seed.get(measure, {}) for name, arm in arms.items()}
        of_baseline = finals.pop(baseline, {})
        for name, difference in paired_differences(of_baseline, finals).items():
            differences[name][measure] = difference
    return differences


def _evaluation_curve(runs: Sequence[FinishedRun]) -> list[EvaluationPoint]:
    points = []
    for rows in zip(*(run.evaluations for run in runs), strict=True):
        accuracy = mean([row["accuracy"] for row in rows])
        step, tokens, seconds = (fmean(row[axis] for row in rows) for axis in ("step", "generated_tokens", "seconds"))
        points.append(EvaluationPoint(**asdict(accuracy), step=step, generated_tokens=tokens, seconds=seconds))
    return points


def _training_curve(runs: Sequence[FinishedRun], metric: str) -> list[TrainingPoint]:
    steps = len(runs[0].metrics)
    width, points = -(-steps // _MOST_POINTS), []
    for start in range(0, steps, width):
        windows = [[row[metric] for row in run.metrics[start : start + width] if metric in row] for run in runs]
        if any(windows):
            over_seeds = mean([fmean(window) for window in windows if window])
            points.append(TrainingPoint(**asdict(over_seeds), step=min(start + width, steps)))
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
