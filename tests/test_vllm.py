"""Rollouts through vLLM: a real server where one is installed, and a fake one for faults."""

import os

import pytest
import torch
from fake_vllm import FakeVllm
from helpers import SMOL, rows_of, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.commands import free_port
from benchmarks.vllm import COMMAND, vllm_server
from rewardhub.errors import InputError, RewardHubError
from rewardhub.plumbing.config import read_config
from rewardhub.train.grpo import train
from rewardhub.train.recipe import Recipe

needs_vllm = pytest.mark.skipif(COMMAND not in os.environ, reason=f"{COMMAND} holds no command that starts vLLM")


@pytest.fixture
def vllm(lab_policy):
    with FakeVllm(lab_policy) as fake:
        yield fake


@pytest.fixture
def run(tmp_path, vllm, lab_policy, lab_problems, address):
    (tmp_path / "recipe.toml").write_text(f"""
        policy = {{ model = "{lab_policy}", prompt = "{{problem}}\\n" }}
        data = {{ train = "{lab_problems}" }}
        sampling = {{ problems = 2, group_size = 4, max_tokens = 12, vllm = {{ url = "{vllm.url}/v1" }} }}
        reward = {{ scorer = "prm", rule = "step", server = "{address}" }}
        train = {{ steps = 2, learning_rate = 1e-3 }}
        eval = {{ problems = 2, samples = 2 }}
    """)

    def with_settings(*settings, out="run"):
        train(Recipe(**read_config(tmp_path / "recipe.toml", settings)), tmp_path / out)
        return tmp_path / out

    return with_settings


@pytest.mark.parametrize("setting", ["train.lora_rank=2", "sampling.temperature=0.7"])
def test_each_update_reaches_the_server_before_it_samples_again(run, vllm, setting):
    folder = run(setting, "train.learning_rate=0.01")
    assert all(r["sampler_gap"] < 1e-4 > r["sync_gap"] and r["grad_norm"] for r in rows_of(folder / "metrics.jsonl"))
    assert [vllm.paths[n + 1] for n, path in enumerate(vllm.paths) if "rpc" in path] == ["/reset_prefix_cache"] * 3
    assert not list(folder.glob("weights-*"))


def test_a_refused_reset_of_the_prefix_cache_is_tried_again(run, vllm):
    vllm.refused_resets = 1
    run("train.steps=1")
    assert vllm.paths[1:5] == ["/collective_rpc", "/reset_prefix_cache", "/reset_prefix_cache", "/v1/completions"]


def test_weights_that_an_earlier_run_left_there_are_replaced(run):
    assert weights(run(out="first") / "final").equal(weights(run(out="second") / "final"))


@pytest.mark.parametrize(
    ("fault", "settings", "error", "message"),
    [
        ({"dev_mode": False}, [], InputError, "VLLM_SERVER_DEV_MODE=1"),
        ({"refused_resets": 100}, [], RewardHubError, "cannot reset its prefix cache"),
        ({"window": 20}, [], InputError, "--max-model-len"),
        ({"raw_logprobs": True}, ["sampling.temperature=0.7"], InputError, "processed_logprobs"),
        ({"reloads": False}, ["sampling.vllm.max_logprob_gap=100"], RewardHubError, "keeps old weights"),
        ({"spoil": lambda choices: choices[:1]}, [], RewardHubError, "sent 1 responses instead of 4"),
        (
            {"spoil": lambda cs: [c | {"token_ids": [5], "logprobs": {"token_logprobs": [-1]}} for c in cs]},
            [],
            RewardHubError,
            "broke off a response: abort",
        ),
        (
            {"spoil": lambda cs: [c | {"logprobs": {"token_logprobs": [-9] * len(c["token_ids"])}} for c in cs]},
            [],
            RewardHubError,
            "in step 1, vLLM's log-probabilities differ",
        ),
        ({}, [f"sampling.vllm.url=http://127.0.0.1:{free_port()}"], RewardHubError, "no vLLM server answers"),
    ],
)
def test_a_fault_stops_the_run_and_is_named(run, vllm, fault, settings, error, message):
    vars(vllm).update(fault)
    with pytest.raises(error, match=message):
        run(*settings, "train.learning_rate=0.01")


def test_another_model_is_found_before_any_sampling(run, vllm):
    vllm.reloads, vllm.spoil = False, None
    torch.nn.init.normal_(vllm.model.lm_head.weight)
    with pytest.raises(RewardHubError, match="after loading the policy's weights"):
        run()


@needs_vllm
def test_a_real_server_follows_large_updates(tmp_path, jsonl, address):
    problems = jsonl({"problem": f"What is {n} + 7?", "answer": n + 7} for n in range(8))
    # vLLM's CPU backend would not reload an output layer that is tied to the embeddings.
    model, untied = AutoModelForCausalLM.from_pretrained(SMOL), str(tmp_path / "untied")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.save_pretrained(untied)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(untied)
    with vllm_server(untied, "--logprobs-mode=processed_logprobs", "--max-model-len=256", "--dtype=float32") as url:
        recipe = Recipe(
            policy={"model": untied},
            data={"train": problems},
            sampling={"problems": 2, "group_size": 4, "max_tokens": 24, "temperature": 0.8}
            | {"vllm": {"url": url, "seeded": torch.cuda.is_available()}},
            reward={"scorer": "tfidf", "server": address},
            train={"steps": 2, "learning_rate": 1e-4, "kl": 0.01, "save_final": False},
            eval={"problems": 2},
        )
        train(recipe, tmp_path / "run")
    first, second = rows_of(tmp_path / "run/metrics.jsonl")
    assert max(first["sampler_gap"], second["sampler_gap"], second["sync_gap"]) < 1e-3
    assert second["kl"] > 0.01  # so old weights would have shown


@needs_vllm
def test_a_real_server_continues_each_step_for_labels(cli, jsonl, address, tmp_path):
    def counting(*numbers):
        return {"response": "Counting:\n" + "".join(f"The answer is {number}.\n" for number in numbers)}

    rows = jsonl([{"problem": "What is 3 + 4?", "answer": 7, "rollouts": [counting(7, 7, 7), counting(95, 95, 95)]}])
    flags = "--method=monte-carlo", "--soft", "--continuations=16", "--max-tokens=96", "--temperature=0.5"
    with vllm_server(SMOL, "--max-model-len=256", "--dtype=float32") as url:
        sampling = "--policy", SMOL, "--vllm", url, *["--unseeded"] * (not torch.cuda.is_available())
        cli("label", rows, *flags, *sampling, "--server", address, "--out", tmp_path / "labels.jsonl")
    right, wrong = (row["labels"] for row in rows_of(tmp_path / "labels.jsonl"))
    assert right[0] == wrong[0]  # the step that they share
    assert right[2] > wrong[2]
