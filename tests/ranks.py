"""What test_ranks.py runs on two processes, and on one to compare. It is all in one launch, since each is slow."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from helpers import Interrupted, interrupted_at, random_batch
from transformers import AutoModelForCausalLM

from rewardhub.errors import RewardHubError
from rewardhub.models.lora import merged_weights
from rewardhub.train.grpo import train
from rewardhub.train.learner import Learner
from rewardhub.train.optimize import start_accelerator
from rewardhub.train.prm.recipe import PrmRecipe
from rewardhub.train.prm.run import train_prm
from rewardhub.train.recipe import Recipe, TrainSettings

# The rows of the second process that have something to teach, and settings.
CASES = {
    "uneven": (1, {}),
    "idle": (0, {"average": "sequence", "max_grad_norm": 0.01}),
    "lora": (4, {"lora_rank": 2, "kl": 0.1, "epochs": 2, "gradient_checkpointing": True}),
    "bfloat16": (1, {"dtype": "bfloat16"}),
}


def updates(base, case, fault=1.0):
    """The measures of two steps, and the weights after them."""
    taught, settings = CASES[case]
    accelerator = start_accelerator()
    model = AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.5).eval()
    torch.manual_seed(0)
    settings = TrainSettings(steps=2, learning_rate=1e-3, micro_batch_size=2, **settings)
    learner, measures = Learner(accelerator, model, settings, temperature=0.7), []
    for step in range(2):
        samples, advantages = random_batch(8, step)
        advantages = [values * fault * (row < 4 + taught) for row, values in enumerate(advantages)]
        share = 8 // accelerator.num_processes
        mine = slice(accelerator.process_index * share, (accelerator.process_index + 1) * share)
        with patch("rewardhub.train.logprobs.LOGITS_AT_ONCE", 5 * model.config.vocab_size):
            measures.append(learner.learn(samples[mine], advantages[mine]))
    return measures, {name: w for name, w in merged_weights(model).items() if name != "lm_head.weight"}


def main(folder):
    plan = json.loads((folder / "plan.json").read_text())
    rank = start_accelerator().process_index
    results = {case: updates(plan["base"], case) for case in CASES}
    for name, run, recipe in (("grpo", train, Recipe(**plan["grpo"])), ("prm", train_prm, PrmRecipe(**plan["prm"]))):
        run(recipe, folder / name)
        with suppress(Interrupted), interrupted_at(3):
            run(recipe, folder / f"{name}-resumed")
        results[f"{name} states"] = [path.name for path in folder.glob(f"{name}-resumed/state/*")]
        run(recipe, folder / f"{name}-resumed", resume=True)
    try:
        updates(plan["base"], "uneven", fault=float("nan"))
    except RewardHubError as error:
        results["fault"] = str(error)
    torch.save(results, folder / f"rank-{rank}.pt")


if __name__ == "__main__":
    # DeepSpeed would spend minutes compiling a faster all-reduce for CPUs. Without it, it uses torch's, as on GPUs.
    with patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        main(Path(sys.argv[1]))
