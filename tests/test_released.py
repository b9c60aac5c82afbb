"""What users stored with release 0.1.0 must keep opening, resuming and growing.

released/make.py made the files in released/v1 with that release's code. These tests use only the public surface, so a
failure here means that a user's files or programs would break: change the code, and not the files.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
from helpers import configured, rows_of, weights
from pytest import approx

from rewardhub import RewardHubError

RELEASED = Path(__file__).parent / "released"
V1 = RELEASED / "v1"
SAVED_STEP, LAST_STEP = 8, 9  # of each GRPO run
SCORE = ["score", "rollouts.jsonl", "--scorer", "math", "--scorer", "tfidf", "--scorer", "prm", "--prm", "prm"]
LABEL = [
    *("label", "problems.jsonl", "--method", "judge", "--scorer", "lab-judge", "--set", "scorers.lab-judge={}"),
    *("--policy", "policy", "--samples", 2, "--max-tokens", 24, "--out", "labelled.jsonl", "--resume"),
]
EXPERIMENT = ["experiment", "recipes/experiment.toml", "--out", "experiment", "--workers", 1]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """Each test works in its own copy of the files, which name each other by relative paths."""
    copy = shutil.copytree(V1, tmp_path / "v1")
    monkeypatch.chdir(copy)
    monkeypatch.syspath_prepend(copy)  # for the plugins in client.py
    yield
    sys.modules.pop("client", None)


def read_json(path):
    return json.loads(Path(path).read_text())


def contents(folder):
    """Each file's bytes and time of change, to show that a command left the folder alone."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_holds(found, released, tolerance=1e-4):
    """Assert that `found` has every value of the JSON `released`. It may have more fields, and round differently."""
    if isinstance(released, dict):
        assert found.keys() >= released.keys()
        for key, value in released.items():
            assert_holds(found[key], value, tolerance)
    elif isinstance(released, list):
        for found_item, released_item in zip(found, released, strict=True):
            assert_holds(found_item, released_item, tolerance)
    elif isinstance(released, float):
        assert found == approx(released, abs=tolerance)
    else:
        assert found == released


def retrain_policy():
    """Put other weights under the policy's name."""
    shutil.copy("finished/float32/final/model.safetensors", "policy")


def assert_logs_go_on(name):
    """Assert that the run kept its rows up to the saved state, and logged the step after it exactly once."""
    run, released = Path("unfinished", name), V1 / "unfinished" / name
    for log in ("metrics.jsonl", "rollouts.jsonl"):
        rows = rows_of(run / log)
        kept = [row for row in rows_of(released / log) if row["step"] <= SAVED_STEP]
        assert rows[:-1] == kept
        assert rows[-1]["step"] == LAST_STEP
    assert (run / "summary.json").exists()
    assert not (run / "state").exists()


def distance_from_the_release(name):
    """How far the resumed run ends from the release's unbroken one, as a share of that run's last update."""
    saved = weights(V1 / "unfinished" / name / f"checkpoints/step-{SAVED_STEP}")
    released = weights(V1 / "finished" / name / "final")
    resumed = weights(Path("unfinished", name, "final"))
    return float((resumed - released).norm() / (released - saved).norm())


def sampled_as_the_release(name):
    """Whether the group logged in the last step has the rollouts that the release sampled."""
    resumed = rows_of(Path("unfinished", name, "rollouts.jsonl"))[-1]["rollouts"]
    released = rows_of(V1 / "finished" / name / "rollouts.jsonl")[-1]["rollouts"]
    return [rollout["token_ids"] for rollout in resumed] == [rollout["token_ids"] for rollout in released]


def assert_goes_on_from_its_state(name):
    """Assert that the last update started from the state's float32 weights and AdamW's moments.

    Most of an update is momentum, so the distance is about 0.7 even if other rollouts are sampled. It is 2 or more if
    the moments are lost, since AdamW's first update moves every weight by the whole learning rate. In the bfloat16
    runs it is about 14 if the weights are rounded to bfloat16.
    """
    assert_logs_go_on(name)
    run = Path("unfinished", name)
    assert not weights(run / "final").equal(weights(run / f"checkpoints/step-{SAVED_STEP}"))
    assert distance_from_the_release(name) < 1.25


@pytest.mark.parametrize("name", ["float32", "lora", "distill"])
def test_an_unfinished_float32_run_ends_near_the_releases_weights(cli, name):
    cli("train", f"recipes/{name}.toml", "--out", f"unfinished/{name}", "--resume")
    assert_goes_on_from_its_state(name)
    # A later sampler may draw other rollouts from the same seed. Distillation samples nothing.
    if name == "distill" or sampled_as_the_release(name):
        assert distance_from_the_release(name) < 0.02
    assert_holds(read_json(f"unfinished/{name}/run.json")["recipe"], read_json(f"finished/{name}/run.json")["recipe"])


def test_an_unfinished_bfloat16_run_goes_on_from_its_state(cli):
    cli("train", "recipes/bfloat16.toml", "--out", "unfinished/bfloat16", "--resume")
    assert_goes_on_from_its_state("bfloat16")


def test_unfinished_runs_under_zero_2_and_3_go_on_from_their_states():
    programs = Path(sys.executable).parent
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    environment |= {"ACCELERATE_USE_DEEPSPEED": "true", "OMP_NUM_THREADS": "1"}
    environment["PATH"] = f"{programs}:{os.environ['PATH']}"
    launch = [programs / "torchrun", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"]
    with subprocess.Popen([*launch, RELEASED / "resume_on_ranks.py"], env=environment) as launcher:
        try:
            assert launcher.wait(500) == 0
        finally:
            launcher.terminate()  # unlike a kill, this lets it stop the ranks
    assert_goes_on_from_its_state("zero2")
    assert_goes_on_from_its_state("zero3")


@pytest.mark.parametrize("name", ["float32", "bfloat16", "lora", "distill"])
def test_a_finished_run_is_not_trained_again(cli, name):
    before = contents("finished")
    printed = cli("train", f"recipes/{name}.toml", "--out", f"finished/{name}", "--resume")
    assert json.loads(printed)["evaluations"] == read_json(f"finished/{name}/summary.json")["evaluations"]
    assert contents("finished") == before


@pytest.mark.parametrize(
    "setting", ["train.dtype=float32", "sampling.batch_size=64", "train.micro_batch_size=2", "reward.patience=5"]
)
def test_a_stated_default_or_an_incidental_setting_is_no_change(cli, setting):
    cli("train", "recipes/float32.toml", "--out", "finished/float32", "--resume", "--set", setting)


@pytest.mark.parametrize("folder", ["finished/float32", "unfinished/float32"])
@pytest.mark.parametrize(("key", "value"), [("train.kl", 0.2), ("train.dtype", "bfloat16")])
def test_a_run_refuses_a_changed_setting(cli, folder, key, value):
    before = contents(folder)
    with pytest.raises(RewardHubError, match=key):
        cli("train", "recipes/float32.toml", "--out", folder, "--resume", "--set", f"{key}={value}")
    assert contents(folder) == before


def test_a_run_refuses_a_changed_policy(cli):
    retrain_policy()
    with pytest.raises(RewardHubError, match=r"cannot resume.*policy"):
        cli("train", "recipes/bfloat16.toml", "--out", "unfinished/bfloat16", "--resume")


def test_a_runs_final_weights_start_a_new_run(cli):
    settings = ["--set", "policy.model=finished/lora/final", "--set", "train.steps=1"]
    cli("train", "recipes/bfloat16.toml", "--out", "next", *settings)
    start = weights("finished/lora/final")
    assert 0 < (weights("next/final") - start).norm() < 0.1 * (start - weights("policy")).norm()


def test_a_runs_logged_rollouts_give_the_advantages_that_it_logged(cli):
    log = Path("finished/float32/rollouts.jsonl")
    printed = cli("advantages", log, "--scorer", "prm", "--rule", "step", "--tokenizer", "policy")
    assert_holds(rows_of(printed), rows_of(log))


def test_an_unfinished_prm_ends_near_the_releases_weights(cli):
    kept = rows_of(Path("prm-unfinished/metrics.jsonl"))[:4]
    cli("train-prm", "--config", "recipes/prm.toml", "--out", "prm-unfinished", "--resume")
    metrics = rows_of(Path("prm-unfinished/metrics.jsonl"))
    assert metrics[:4] == kept
    assert_holds(metrics, rows_of(Path("prm/metrics.jsonl")), tolerance=1e-3)
    # An update moves a weight by up to the learning rate, which is 0.01.
    assert (weights("prm-unfinished") - weights("prm")).abs().mean() < 1e-4


def test_a_finished_prm_is_not_trained_again_and_refuses_a_changed_setting(cli):
    before, command = contents("prm"), ["train-prm", "--config", "recipes/prm.toml", "--out", "prm", "--resume"]
    assert_holds(json.loads(cli(*command)), read_json("prm/summary.json"))
    with pytest.raises(RewardHubError, match="epochs"):
        cli(*command, "--set", "epochs=3")
    assert contents("prm") == before


def test_an_experiment_trains_only_its_missing_run(cli):
    runs = Path("experiment/runs")
    finished = contents(runs)
    cli(*EXPERIMENT)
    assert contents(runs / "tfidf/seed-0") | contents(runs / "prm/seed-0") == finished
    assert not (runs / "tfidf/seed-1").exists()
    assert [row["step"] for row in rows_of(runs / "prm/seed-1/metrics.jsonl")] == [1, 2]
    assert not weights(runs / "prm/seed-1/final").equal(weights("policy"))
    # Seeds of one arm are averaged, so the new run must have the settings and the scorer of the old one.
    old, new = read_json(runs / "prm/seed-0/run.json"), read_json(runs / "prm/seed-1/run.json")
    assert_holds(new["recipe"], old["recipe"] | {"seed": 1})
    assert new["scorer"]["fingerprint"] == old["scorer"]["fingerprint"]

    # The folder now holds files of both releases, and must still be accepted.
    complete = contents(runs)
    cli(*EXPERIMENT)
    assert contents(runs) == complete


def test_an_experiment_reports_its_finished_runs_as_the_release_did(cli):
    released = read_json("experiment/report.json")
    Path("experiment/report.json").unlink()
    cli(*EXPERIMENT, "--set", "seeds=[0]", "--set", "train.micro_batch_size=1")  # which changes no arm
    assert_holds(read_json("experiment/report.json")["arms"], released["arms"])


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("train.learning_rate=0.02", "train.learning_rate"),
        ("arms.tfidf.options.decay=0.7", "reward.options.decay"),
        ("arms.tfidf.differs.train.dtype=float32", "train.dtype"),
        ("reward.scorers.prm.dtype=bfloat16", "reward.scorers.prm.dtype"),
    ],
)
def test_an_experiment_refuses_a_changed_arm(cli, setting, named):
    before = contents("experiment/runs")
    with pytest.raises(RewardHubError, match=named):
        cli(*EXPERIMENT, "--set", setting)
    assert contents("experiment/runs") == before


def test_scorers_keep_their_fingerprints_and_the_client_script_gets_the_same_results(endpoint):
    tables = tomllib.loads(Path("recipes/scorers.toml").read_text())
    for table in tables.values():
        if table.get("type") == "judge":
            table["url"] = endpoint.url
    with configured(**tables) as hub:
        fingerprints = {name: info.fingerprint for name, info in hub.scorers().items()}
        found = import_module("client").main(hub.address)
    assert fingerprints == read_json("fingerprints.json")
    assert_holds(found, read_json("client.json"), tolerance=1e-3)


def test_a_scored_file_that_was_cut_short_is_completed(cli):
    whole_lines = Path("scored-cut.jsonl").read_text().rpartition("\n")[0]
    cli(*SCORE, "--out", "scored-cut.jsonl", "--resume")
    assert Path("scored-cut.jsonl").read_text().startswith(whole_lines)
    assert_holds(rows_of(Path("scored-cut.jsonl")), rows_of(Path("scored.jsonl")))


def test_a_scored_file_takes_another_scorers_scores(cli):
    rows = rows_of(cli("score", "scored.jsonl", "--scorer", "client:Brevity"))
    assert_holds(rows, rows_of(Path("scored.jsonl")))
    assert rows[0]["rollouts"][0]["scores"].keys() == {"math", "tfidf", "prm", "client:Brevity"}


def test_the_prm_gives_the_releases_scores_in_bfloat16(cli):
    printed = cli("score", "rollouts.jsonl", "--scorer", "prm", "--prm", "prm", "--dtype", "bfloat16")
    assert_holds(rows_of(printed), rows_of(Path("scored-bfloat16.jsonl")), tolerance=0.005)


def cache_entries():
    """When each entry was last used, by its key."""
    with closing(sqlite3.connect("cache.sqlite")) as database:
        return dict(database.execute("SELECT key, used FROM entries"))


def test_the_cache_gives_hits_and_takes_new_entries(cli):
    stored, options = cache_entries(), ["--scorer", "prm", "--prm", "prm", "--cache", "cache.sqlite"]
    cli("score", "rollouts.jsonl", *options)
    printed = cli("score", "rollouts.jsonl", *options, "--dtype", "bfloat16")
    assert_holds(rows_of(printed), rows_of(Path("scored-bfloat16.jsonl")), tolerance=0)
    # A miss would add an entry, and a hit marks its entry as used.
    used = cache_entries()
    assert used.keys() == stored.keys()
    assert all(used[key] != stored[key] for key in stored)

    cli("score", "finished/float32/rollouts.jsonl", *options)
    assert cache_entries().keys() > stored.keys()


def test_a_labelled_file_that_was_cut_short_is_completed(cli):
    labelled = Path("labelled.jsonl")
    released = rows_of(labelled)
    first_batch = [row for row in released if row["group"] < 64]
    labelled.write_bytes(labelled.read_bytes()[:-100])
    counts = json.loads(cli(*LABEL))
    rows = rows_of(labelled)
    assert rows[: len(first_batch)] == first_batch
    assert len(rows) - len(first_batch) == counts["rows"] > 0
    assert {row["run"] for row in rows} == {released[0]["run"]}


def test_a_labelled_file_refuses_a_changed_setting_or_policy(cli):
    with pytest.raises(RewardHubError, match="cannot resume"):
        cli(*LABEL, "--temperature", 0.5)
    retrain_policy()
    with pytest.raises(RewardHubError, match="cannot resume"):
        cli(*LABEL)
    assert Path("labelled.jsonl").read_bytes() == (V1 / "labelled.jsonl").read_bytes()


def test_a_labelled_file_trains_a_prm(cli):
    printed = cli("train-prm", "labelled.jsonl", "--base", "policy", "--out", "new", "--set", "validation_share=0")
    labels = [label for row in rows_of(Path("labelled.jsonl")) for label in row["labels"] if label is not None]
    assert json.loads(printed)["train"]["steps"] == len(labels)
