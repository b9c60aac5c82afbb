"""python -m benchmarks [JOB ...] [--model MODEL] [--data FOLDER] [--dtype DTYPE]"""

import argparse
import gc
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from accelerate.state import AcceleratorState

from benchmarks import vllm
from benchmarks.consistency import consistency
from benchmarks.credit import credit
from benchmarks.faults import faults
from benchmarks.grpo_step import against_release, grpo_step
from benchmarks.prm_scoring import against_transformers, against_vllm, matrix_rate
from benchmarks.prm_training import prm_training
from benchmarks.sampling import against_generate_batch, sampling
from benchmarks.scale import scale
from benchmarks.service import service_cost
from benchmarks.soak import soak
from benchmarks.staleness import staleness
from benchmarks.update import update, update_with_kl
from benchmarks.workload import SHAPES, Workload
from rewardhub.models.loading import best_device

JOBS = {
    "prm-scoring": against_transformers,
    "prm-rate": matrix_rate,
    "prm-vllm": against_vllm,
    "prm-training": prm_training,
    "consistency": consistency,
    "sampling": sampling,
    "generate-batch": against_generate_batch,
    "update": update,
    "update-kl": update_with_kl,
    "staleness": staleness,
    "grpo-step": grpo_step,
    "grpo-release": against_release,
    "service": service_cost,
    "credit": credit,
    "soak": soak,
    "faults": faults,
    "scale": scale,
}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--model", default="1.5B", help=f"a pretrained model, or random weights: {', '.join(SHAPES)}")
    parser.add_argument("--data", type=Path, help="the folder of public data sets, instead of the built-in task")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="of the arithmetic")
    parser.add_argument("--size", type=int, default=16, help="scales the work of a round")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up")
    parser.add_argument("--minutes", type=float, default=10, help="of the soak")
    parser.add_argument("--compile", action="store_true", help="compile the layers of the policy and of the PRM")
    parser.add_argument("--release", type=Path, help="a checkout of release 0.1.0, for sampling and grpo-release")
    options, device = parser.parse_args(words), best_device()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"no job is called {unknown.pop()}")
    if options.data and options.model in SHAPES:
        parser.error("--data needs a pretrained --model: the random ones know only the built-in task's words")
    if options.model in SHAPES and options.model != "tiny" and device == "cpu":
        print(f"Skipped: a {options.model} model needs a CUDA device. On a CPU, name a small --model.")
        return
    transformers.logging.disable_progress_bar()
    print(
        options.model, "on", torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    )
    with TemporaryDirectory() as folder:
        workload = Workload(
            options.model,
            options.data,
            device,
            options.dtype,
            options.size,
            options.rounds,
            Path(folder),
            options.minutes,
            options.release,
            options.compile,
        )
        for job in options.jobs or JOBS:
            if job == "prm-vllm" and vllm.COMMAND not in os.environ:
                print(f"\nSkipped {job}: {vllm.COMMAND} does not hold a command that starts vLLM.")
            elif job == "grpo-release" and not options.release:
                print(f"\nSkipped {job}: --release names no checkout.")
            elif (
                job in ("prm-training", "grpo-step", "grpo-release", "update", "update-kl", "staleness")
                and options.model == "7B"
            ):
                print(f"\nSkipped {job}: training a 7B model at 18 bytes a parameter takes more than one device.")
            else:
                JOBS[job](workload)
                AcceleratorState._reset_state(reset_partial_state=True)  # TRL leaves its precision there
                gc.collect()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
