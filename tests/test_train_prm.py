import json
import math
from collections import Counter
from itertools import islice

import pytest
import torch
from helpers import Interrupted, configured, group, interrupted_at, rows_of, weights
from huggingface_hub import ModelCard
from pytest import approx

from rewardhub.data.step_labels import RatedStep, read_labels
from rewardhub.errors import InputError
from rewardhub.models.prm.model import Prm
from rewardhub.train.prm.data import Data, Mixture, pack_rated_steps
from rewardhub.train.prm.recipe import PrmRecipe
from rewardhub.train.prm.validation import Readings


def trl(problem, *labels, **fields):
    return {"prompt": str(problem), "completions": list("abcd"[: len(labels)]), "labels": labels, **fields}


def test_validation_shares_no_problem_with_training_in_any_set(jsonl):
    sets = [jsonl([trl(f"{n}{end}", True) for n in range(20)], f"{len(end)}.jsonl") for end in ("", "\n")]
    data = Data.read(PrmRecipe(data=sets, base="", validation_share=0.2))
    assert (list(map(len, data.train)), len(data.validation.steps), len(data.validation.outcomes)) == ([16, 16], 8, 8)
    assert not {int(s.problem) for steps in data.train for s in steps} & {int(s.problem) for s in data.validation.steps}


def test_problems_shared_with_an_evaluation_set_are_counted_however_they_are_spaced(jsonl, caplog):
    labels = jsonl([trl("What is $2+2$? ", True), trl("Other", True)])
    problems = jsonl([{"question": "what is 2 + 2?"}, {"question": "What is 2 + 3?"}], "eval.jsonl")
    assert Data.read(PrmRecipe(data=[labels], base="", eval=[problems])).shared_problems == {problems: 1}
    assert f"1 problems of {problems} are in the training data" in caplog.text


def test_the_labels_splitter_is_the_default_and_two_are_refused(jsonl):
    first, second = (jsonl([trl(1, True, splitter=name)], f"{name}.jsonl") for name in ("sentence", "paragraph"))
    assert Data.read(PrmRecipe(data=[first], base="")).splitter == "sentence"
    assert Data.read(PrmRecipe(data=[first, second], base="", splitter="line")).splitter == "line"
    with pytest.raises(InputError, match="split by paragraph and by sentence"):
        Data.read(PrmRecipe(data=[first, second], base=""))


def test_weights_are_shares_of_an_epochs_steps_and_every_step_gets_its_turn(tiny_prm):
    large = [RatedStep(f"large {n}", ("a",), 1) for n in range(90)]
    small = [RatedStep(f"small {n}", steps, -1) for n in range(5) for steps in (("a",), ("a", "b"))]
    recipe = PrmRecipe(data=["large", "small"], weights=[2, 3], base="", pack_tokens=0)
    epochs = list(islice(Mixture(Prm.load(tiny_prm), [large, small], recipe).epochs(seed=0), 20))
    assert Counter(target for rated in epochs[0] for target in rated.targets) == {(0, 0, 1): 40, (1, 0, 0): 60}
    assert len({id(rated) for packs in epochs for rated in packs}) == 95
    with pytest.raises(ValueError, match="1 weights for 2 data sets"):
        PrmRecipe(data=["large", "small"], weights=[1], base="")


def reading(rating, *chances, problem="P"):
    """A rated step, with the scores that a PRM gave to it and those before it."""
    logits = torch.tensor([[1 - chance, 1e-30, chance] for chance in chances], dtype=torch.float64).log()
    return RatedStep(problem, tuple(map(str, chances)), rating), logits


def test_the_temperature_makes_confidence_match_frequency():
    readings = Readings([reading(1, 0.9)] * 75 + [reading(-1, 0.9)] * 25, [])
    assert readings.calibrated().temperature == approx(math.log(9) / math.log(3), rel=1e-3)
    errors = [each.measures()["calibration_error"] for each in (readings, readings.calibrated())]
    assert errors == approx([0.15, 0], abs=1e-3)
    assert Readings(readings.steps[::5], []).calibrated().temperature == 1  # too few to go by


def test_the_threshold_names_first_mistakes_and_the_aggregation_tells_outcomes():
    clean, wrong = [reading(1, 0.9), reading(1, 0.9, 0.8)], [reading(1, 0.85), reading(-1, 0.85, 0.7)]
    later = reading(-1, 0.85, 0.7, 0.99)  # not a first mistake
    threshold, f1 = Readings([*clean, *wrong, later] * 20, []).threshold()
    assert (0.7 < threshold < 0.72, f1) == (True, 1)
    assert Readings(clean * 40 + wrong, []).threshold() is None
    aurocs = Readings([], [reading(1, 0.2, 0.9), reading(-1, 0.9, 0.4)] * 20).aggregations()
    assert aurocs == {"min": 0, "product": 0, "mean": 0, "last": 1}


def settings(**values):
    values = {"learning_rate": 0.02, "epochs": 3, "pack_tokens": 128, "packs_per_update": 1} | values
    return [f"--set={name}={value}" for name, value in values.items()]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_what_is_fitted_on_validation_data_is_what_is_served(cli, jsonl, lab_policy, tmp_path, lora_rank):
    ends = [("1", 0.95, True), ("2", 0.8, True), ("3", 0, False)]
    rows = [
        {"prompt": f"{n // 30} {n % 30}", "completions": ["and", end], "labels": [True, label], "correct": correct}
        for n in range(80)
        for end, label, correct in ends
    ]
    flags = "--base", lab_policy, "--out", (out := tmp_path / "prm"), "--test", jsonl(rows[:3], "test.jsonl")
    fitting = settings(validation_share=0.3, lora_rank=lora_rank, learning_rate=0.005, epochs=6)
    summary = json.loads(cli("train-prm", jsonl(rows), *flags, *fitting))
    found = summary["calibration"]
    assert (found["temperature"] != 1, found["first_mistake_f1"], found["aggregation"]) == (True, 1, "min")
    assert summary["validation"]["loss"] < rows_of(out / "validation.jsonl")[-1]["loss"]

    with configured(prm={"model": str(out)}) as hub:
        [results] = hub.score("prm", [group(*(f"and\n{end}" for end, *_ in ends), problem="0 0")])
    served = [(r.step_scores[0], 1) for r in results] + [
        (r.step_scores[1], e[1]) for r, e in zip(results, ends, strict=True)
    ]
    losses = [-label * math.log(score) - (1 - label) * math.log(1 - score) for score, label in served]
    assert sum(losses) / 6 == approx(summary["test"]["loss"], abs=2e-3)
    assert results[1].step_scores[1] == approx(0.8, abs=0.15)  # a soft label is not rounded
    assert [(result.threshold, result.first_below()) for result in results[1:]] == [
        (found["threshold"], i) for i in (None, 1)
    ]

    card = ModelCard.load(out / "README.md")
    assert card.data.tags == ["rewardhub", "process-reward-model"]
    assert f"{summary['test']['loss']:.3f}" in card.text and "The labels cover 1 problems" in card.text
    assert "Fitted to the validation labels: temperature, threshold, aggregation." in card.text


def test_an_orm_learns_from_outcomes_alone_and_is_served_as_a_scalar(cli, jsonl, lab_policy, tmp_path):
    rollouts = [{"response": "1\n2", "correct": True}, {"response": "1\n3", "correct": False}]
    command = "train-prm", jsonl({"problem": str(n), "rollouts": rollouts} for n in range(30)), "--base", lab_policy
    with pytest.raises(InputError, match=r"holds no rated step; .* outcome_only=true trains an ORM"):
        cli(*command, "--out", tmp_path / "orm")
    summary = json.loads(
        cli(*command, "--out", tmp_path / "orm", *settings(outcome_only="true", learning_rate=0.005, epochs=9))
    )
    assert summary["train"]["steps"] == 56
    with configured(orm={"type": "prm", "model": str(tmp_path / "orm")}) as hub:
        [[right, wrong]] = hub.score("orm", [group("1\n2", "1\n3", problem="4")])
    assert (right.kind, right.score > 0.5 > wrong.score) == ("scalar", True)


@pytest.mark.parametrize("setting", ["lora_rank=0", "lora_rank=4", "frozen_layers=1", "gradient_checkpointing=true"])
def test_a_trained_checkpoint_is_served_and_has_learned(cli, jsonl, tiny_base, tmp_path, setting):
    rows = [
        {"prompt": f"Problem {n}", "completions": ["fine", last], "labels": [True, last == "right"]}
        for n in range(24)
        for last in ("right", "oops")
    ]
    settings = [setting, "learning_rate=0.02", "epochs=6", "pack_tokens=64", "packs_per_update=1", "splitter=sentence"]
    options = [word for each in settings for word in ("--set", each)]
    summary = json.loads(cli("train-prm", jsonl(rows), "--base", tiny_base, "--out", tmp_path / "prm", *options))
    assert summary["validation"]["bad_step_auroc"] == 1
    assert (tmp_path / "prm" / "model.safetensors").exists()
    assert "It is not calibrated." in (tmp_path / "prm" / "README.md").read_text()  # from so few validation labels
    assert Prm.load(str(tmp_path / "prm")).network.score.bias[1] < -10  # these labels are never neutral
    with configured(prm={"model": str(tmp_path / "prm")}) as hub:
        assert hub.info("prm").splitter == "sentence"
        [[good, bad]] = hub.score("prm", [group("fine\nright", "fine\noops", problem="Problem 3")])
    assert good.score > 0.5 > bad.score
    with pytest.raises(InputError, match="already exists"):
        cli("train-prm", jsonl(rows), "--base", tiny_base, "--out", tmp_path / "prm")


@pytest.mark.parametrize("recorded", [{}, {"splitter": "line"}])  # a format-1 record may spell out the default
def test_a_resumed_prm_is_the_undisturbed_one_dropout_included(cli, jsonl, tiny_base, tmp_path, recorded):
    rows = [{"prompt": f"P{n}", "completions": ["a", "b"], "labels": [True, n % 2 == 0]} for n in range(8)]
    settings = "epochs=2", "pack_tokens=0", "packs_per_update=2", "save_every=2", "learning_rate=0.01"
    command = "train-prm", jsonl(rows), "--base", tiny_base, *(f"--set={setting}" for setting in settings), "--out"
    cli(*command, tmp_path / "whole")
    with pytest.raises(Interrupted), interrupted_at(5):
        cli(*command, tmp_path / "resumed")
    record = json.loads((tmp_path / "resumed/run.json").read_text())
    (tmp_path / "resumed/run.json").write_text(json.dumps(record | {"recipe": record["recipe"] | recorded}))
    jsonl([*rows[1:], rows[0] | {"labels": [False, False]}])
    with pytest.raises(InputError, match="data_digest was"):
        cli(*command, tmp_path / "resumed", "--resume")
    jsonl(rows)
    cli(*command, tmp_path / "resumed", "--resume")
    assert weights(tmp_path / "resumed").equal(weights(tmp_path / "whole"))


def test_prm800k_packs_to_a_twentieth_of_its_rows(data, tiny_prm):
    assert len(read_labels(str(data / "prm800k/raw_sample.jsonl")).steps) == 292  # of 304: one row is a screening one
    steps = read_labels(str(data / "prm800k/phase1_train.parquet")).steps
    prm = Prm.load(tiny_prm)
    prm.format = prm.format.model_copy(update={"max_tokens": 8192})
    [tree] = pack_rated_steps(prm, steps, 10**9, None)
    row_tokens = sum(tree.pack.positions[end] + 1 for end in tree.ends)
    assert (len(steps), round(row_tokens / len(tree.pack.token_ids), 1)) == (48_672, 19.9)
