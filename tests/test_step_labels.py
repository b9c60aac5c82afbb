import pytest
from datasets import Dataset

from rewardhub.data.step_labels import RatedStep, read_labels
from rewardhub.errors import InputError

TAG = "\u043a\u0438"  # Math-Shepherd's


def raw(steps, **fields):
    return {"question": {"problem": "P"}, "label": {"steps": steps, "finish_reason": "found_error"}, **fields}


def step(*ratings, chosen=None, human=None, **fields):
    completions = [{"text": text, "rating": rating, **fields} for text, rating in ratings] or None
    return {"completions": completions, "chosen_completion": chosen, "human_completion": human and {"text": human}}


def test_the_raw_schema_keeps_unchosen_wrong_steps_and_follows_human_ones(jsonl):
    rows = [
        raw([step(("a", 1), ("b", 0), chosen=1), step(("c", None), human="h"), step(("d", -1), ("e", 1)), step()]),
        raw([step(("f", 1), chosen=0, flagged=True), step(("g", -1))]),
        raw([step(("x", 1))], is_quality_control_question=True),
        raw([step(("x", 1))], is_initial_screening_question=True),
        {"question": {"problem": "P"}, "label": {"steps": [step(("x", 1))], "finish_reason": "bad_problem"}},
    ]
    rated = [("".join(each.steps), each.rating) for each in read_labels(jsonl(rows)).steps]
    assert rated == [("a", 1), ("b", 0), ("bhd", -1), ("bhe", 1), ("fg", -1)]


def test_the_stepwise_and_trl_forms_from_parquet_and_as_a_data_set(tmp_path):
    stepwise = [{"instruction": "007", "responses": ["1"], "next_response": "2", "rating": r} for r in (-1.0, None)]
    Dataset.from_list(stepwise).to_parquet(tmp_path / "steps.parquet")
    Dataset.from_list([{"prompt": "P", "completions": ["a", "b"], "labels": [True, False]}]).to_parquet(
        tmp_path / "hub" / "test.parquet"
    )
    assert read_labels(str(tmp_path / "steps.parquet")).steps + read_labels(f"{tmp_path}/hub@test").steps == [
        RatedStep("007", ("1", "2"), -1),
        RatedStep("P", ("a",), 1),
        RatedStep("P", ("a", "b"), -1),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "P", "completions": ["a"], "labels": []}, "line 1: labels: 0 labels for 1"),
        ({"instruction": "P", "responses": [], "next_response": "a", "rating": 2}, "line 1: rating"),
        (raw([step(("a", 1), chosen=3)]), r"line 1: label.steps\[0\]: chosen_completion"),
        ({"prompt": "P", "completions": ["a"], "labels": [-1]}, r"line 1: labels\[0\]"),
        ({"prompt": "P", "completions": ["a"], "labels": [1], "rewardhub_format": 2}, "line 1: rewardhub_format"),
        ({"input": f"P? a {TAG}", "label": "P? a ?"}, "line 1: label: expected the input, with"),
        ({"input": f"P? 1 {TAG}", "label": "P? 1 + 1 -"}, "line 1: label: expected the input, with"),
        ({"text": "a"}, "line 1: no step labels"),
    ],
)
def test_bad_labels_name_the_line_and_field(jsonl, row, message):
    with pytest.raises(InputError, match=message):
        read_labels(jsonl([row]))


def rated(steps):
    return [("|".join(each.steps), each.rating) for each in steps]


def test_math_shepherds_form_whatever_signs_and_tags_its_text_holds(jsonl):
    texts = [
        "What is 1 + -2? Step 1: 1 - 2 = -1 {}\nStep 2: The answer is: +1 {}",
        "A tag {} in the problem. step 1: a {}",
        "Is it? Why? No marker {}\nlast {}",
        "No end to the problem {}",
    ]
    labels = read_labels(jsonl({"input": text.format(TAG, TAG), "label": text.format("+", "-")} for text in texts))
    assert [each.problem for each in labels.outcomes] == ["What is 1 + -2?", "A tag in the problem.", "Is it? Why?"]
    assert rated(labels.steps) == [
        ("Step 1: 1 - 2 = -1", 1),
        ("Step 1: 1 - 2 = -1|Step 2: The answer is: +1", -1),
        ("step 1: a", -1),
        ("No marker", 1),
        ("No marker|last", -1),
    ]
    assert labels.left_out.total() == 1


def test_soft_and_missing_labels_and_where_an_outcome_comes_from(jsonl):
    rows = [
        {"prompt": "P", "completions": ["a", "b", "c"], "labels": [0.25, 0, None], "correct": True},
        {"prompt": "P", "completions": ["d"], "labels": [False]},
        {"prompt": "P", "completions": ["e"], "labels": [True], "correct": None},
        raw([step(("f", -1))], question={"problem": "P", "pre_generated_steps": ["f", "g"]}),
    ]
    labels = read_labels(jsonl(rows))
    assert labels.steps[:2] == [RatedStep("P", ("a",), 1, 0.25), RatedStep("P", ("a", "b"), -1)]
    assert rated(labels.outcomes) == [("a|b|c", 1), ("d", -1), ("f|g", -1)]


def test_labelled_rollouts(jsonl):
    rollouts = [
        {"steps": ["a", "b", "c"], "first_mistake": 1},
        {"response": "d\ne", "correct": True, "first_mistake": None},
        {"response": "f\ng", "correct": False, "first_mistake": 1},  # of which steps?
        {"response": "h", "first_mistake": None},
        {"response": "i", "correct": True, "truncated": True},
    ]
    processbench = {"problem": "P", "steps": ["j"], "label": -1, "final_answer_correct": False}
    labels = read_labels(jsonl([{"problem": "P", "rollouts": rollouts}, processbench]))
    assert rated(labels.steps) == [("a", 1), ("a|b", -1), ("d\n", 1), ("d\n|e", 1), ("j", 1)]
    assert rated(labels.outcomes) == [("d\n|e", 1), ("f\n|g", -1), ("i", -1), ("j", -1)]
