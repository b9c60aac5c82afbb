"""What only a CUDA device can show. `make test-gpu` runs these, with no download."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, configured, group, rows_of, tiny_lm, weights
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

from benchmarks.commands import free_port
from benchmarks.workload import Workload
from rewardhub import Rollout
from rewardhub.lab.task import Problem
from rewardhub.models.logprobs import Logprobs
from rewardhub.models.prm.model import Prm
from rewardhub.rollout.trajectory import Trajectory
from rewardhub.train.learner import Learner
from rewardhub.train.processes import start_accelerator
from rewardhub.train.recipe import TrainSettings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
GB = 1e9


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Randomly initialised models by shape, each made when first used."""
    return {s: Workload(s, None, "cuda", "bfloat16", 1, 1, tmp_path_factory.mktemp("large")) for s in ("1.5B", "7B")}


def long_group():
    """16 rollouts of about 4,096 tokens."""
    rng = random.Random(0)
    steps = ([step for _ in range(65) for step in Problem.draw(rng).solution()] for _ in range(16))
    return group(*(Rollout(steps=each) for each in steps), problem=Problem.draw(rng).text)


def memory_used(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return work(), torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.001), ("bfloat16", 0.1)])
def test_log_probabilities_and_gradients_equal_the_cpus(architecture, dtype, tolerance):
    rng, settings = random.Random(0), TrainSettings(steps=1, dtype=dtype)
    prompt = rng.choices(range(40), k=70)
    samples = [Trajectory(prompt, rng.choices(range(40), k=k)) for k in (1, 9, 50, 400, 1500)]  # both kinds of block
    results = []
    for device in map(torch.device, ("cpu", "cuda")):
        model = Logprobs(tiny_lm(architecture, initializer_range=0.05)).to(device)
        model.recompute_layers()
        with settings.autocast(device):
            values = model(samples, 0.7)
        values.mean().backward()
        results.append([values.cpu(), torch.cat([p.grad.flatten() for p in model.parameters()]).cpu()])
    for expected, computed in zip(*results, strict=True):
        assert (computed - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("shape", ["1.5B", "7B"])
def test_a_long_group_is_scored_in_little_memory_as_each_rollout_would_be_alone(large, shape):
    folder, long = large[shape].prm, long_group()
    with configured(prm={"model": folder, "dtype": "bfloat16"}) as hub:
        [results], used = memory_used(lambda: hub.score("prm", [long]))
    assert used < 4 * GB  # a dense mask over the group would take 8 GB by itself
    prm = Prm.load(folder, "bfloat16")
    [path] = prm.encode([(long.problem, long.rollouts[-1].steps)])
    plain = AutoModelForTokenClassification.from_pretrained(folder, dtype=torch.bfloat16).to("cuda")
    with torch.no_grad():
        bad = plain(torch.tensor([sum(path, ())], device="cuda")).logits[0].float().softmax(1)[:, 0].cpu().numpy()
    assert np.abs(1 - bad[np.cumsum(list(map(len, path)))[1:] - 1] - results[-1].step_scores).mean() < 0.02


def test_a_pass_that_really_runs_out_of_memory_is_halved(large, caplog):
    with configured(prm={"model": large["1.5B"].prm, "dtype": "bfloat16", "pack_tokens": 100_000}) as hub:
        torch.cuda.empty_cache()
        ballast = torch.empty(int(torch.cuda.mem_get_info()[0] - 1.5 * GB), dtype=torch.uint8, device="cuda")
        [results] = hub.score("prm", [long_group()])
        del ballast
    torch.cuda.empty_cache()  # for the tests that start other processes
    assert "out of memory" in caplog.text
    assert None not in [result.score for result in results]


def test_an_update_on_long_rollouts_holds_little_beside_the_models_state(large):
    model, rng = AutoModelForCausalLM.from_pretrained(large["1.5B"].language_model, dtype="float32"), random.Random(0)
    settings = TrainSettings(steps=1, dtype="bfloat16", gradient_checkpointing=True, micro_batch_size=4)
    samples = [Trajectory([3] * 100, rng.choices(range(40), k=4096)) for _ in range(4)]
    learner = Learner(start_accelerator(), model.eval(), settings, 1.0)
    measures, used = memory_used(lambda: learner.learn(samples, [np.full(4096, a) for a in (1, -1, 1, -1)]))
    assert measures["grad_norm"] > 0
    assert used < 12 * model.num_parameters() + 8 * GB  # the batch's logits alone would take 10 GB


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_makes_the_same_update(cli, tmp_path, lab_policy, lab_problems, stage):
    (tmp_path / "recipe.toml").write_text(f"""
        policy = {{ model = "{lab_policy}", prompt = "{{problem}}\\n" }}
        data = {{ train = "{lab_problems}" }}
        sampling = {{ problems = 2, group_size = 4, max_tokens = 30 }}
        reward = {{ scorer = "tfidf" }}
        train = {{ steps = 1, learning_rate = 1e-3 }}
        eval = {{ problems = 2 }}
    """)
    cli(*(command := ["train", tmp_path / "recipe.toml", "--out"]), tmp_path / "plain")
    tools, config = Path(sys.executable).parent, ROOT / f"trainers/deepspeed/zero{stage}.yaml"
    launch = [tools / "accelerate", "launch", f"--config_file={config}", "--num_processes=1"]
    launch += [f"--main_process_port={free_port()}", "-m", "rewardhub", *command, tmp_path / "sharded"]
    subprocess.run(launch, check=True, timeout=300, env=os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"})
    [plain], [sharded] = (rows_of(tmp_path / name / "metrics.jsonl") for name in ("plain", "sharded"))
    assert sharded["grad_norm"] == pytest.approx(plain["grad_norm"], rel=0.01)
    start, ours, theirs = map(weights, (lab_policy, tmp_path / "sharded/final", tmp_path / "plain/final"))
    assert (ours - theirs).norm() < 0.1 * (theirs - start).norm()


def test_the_demo_learns_in_bfloat16(cli, tmp_path):
    settings = "seeds=[0]", "train.steps=20", "eval.every=0", "train.dtype=bfloat16"
    cli("demo", "--out", tmp_path, *(f"--set={setting}" for setting in settings))
    arms = json.loads((tmp_path / "report.json").read_text())["arms"]
    for name in ("grpo", "cliff"):
        assert arms[name]["after"]["accuracy"]["value"] > arms[name]["before"]["accuracy"]["value"] + 0.2
