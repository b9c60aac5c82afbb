"""How much of the wait for a slow scorer is hidden by sampling one batch ahead."""

from statistics import median

from benchmarks.stepping import REWARD, Alternating, load_learner, stepping
from benchmarks.workload import TOO_SMALL_TO_LEARN, Workload
from rewardhub.train.processes import start_accelerator
from rewardhub.train.recipe import Recipe

_PARTS = "seconds", "sample_seconds", "reward_wait_seconds", "update_seconds"


def staleness(workload: Workload) -> None:
    """The slow scorer takes as long over each group as a whole step with an instant one does."""
    accelerator = start_accelerator()
    problems = workload.groups("GSM8K", max(workload.size // 8, 1))
    print(f"\nA step of {len(problems)} x 8 rollouts of up to {4 * workload.size} tokens, {workload.dtype}.\n")
    print("| max_staleness | scorer | seconds | sampling | rewards | update | against instant |\n" + "| --- " * 7 + "|")
    for steps_old in (0, 1):
        recipe = Recipe.model_validate(
            {
                "policy": {"model": workload.language_model, "chat": workload.model.endswith("-Instruct")},
                "data": {"train": "given"},
                "sampling": {"problems": len(problems), "group_size": 8, "max_tokens": 4 * workload.size},
                "reward": REWARD,
                "train": {"steps": 10**6, "max_staleness": steps_old, "dtype": workload.dtype}
                | {"learning_rate": TOO_SMALL_TO_LEARN},
            }
        )
        with stepping(
            accelerator, recipe, problems, load_learner(accelerator, recipe), scorer := Alternating()
        ) as steps:
            for name in ("instant", "slow"):
                # Two steps pass before a scorer's new pace shows in full.
                rows = [steps.take().metrics for _ in range(2 + workload.rounds)][2:]
                parts = [median(row[part] for row in rows) for part in _PARTS]
                scorer.seconds = scorer.seconds or parts[0]
                cells = " | ".join(f"{value:.3g}" for value in (*parts, parts[0] / scorer.seconds))
                print(f"| {steps_old} | {name} | {cells} |", flush=True)
