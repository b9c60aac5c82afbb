import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardhub import Rollout
from rewardhub.errors import InputError
from rewardhub.text.steps import locate, split

SPLITTERS = ["paragraph", "line", "sentence", "marker:<step>"]
FRAGMENTS = [
    "a",
    "B",
    "1",
    ". ",
    "! ",
    "。",
    "\n",
    "\r\n",
    "\n\n",
    " ",
    "$",
    "$$",
    "\\[",
    "\\]",
    "```",
    "<step>",
    "1. ",
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join) | st.text()


@pytest.mark.parametrize("splitter", SPLITTERS)
@given(texts)
def test_no_character_is_lost_and_no_step_is_blank(splitter, text):
    steps = split(text, splitter)
    assert "".join(steps) == text
    assert all(step.strip() for step in steps) or not text.strip()
    assert [text[start:end] for start, end in locate(steps, text)] == steps


@pytest.mark.parametrize(
    ("splitter", "steps"),
    [
        ("paragraph", ["a\nb\n\n", "c\n \n\n", "d\n"]),
        ("paragraph", ["a\r\n\r\n", "b"]),
        ("paragraph", ["$$\na\n\nb\n$$\n\n", "c"]),
        ("paragraph", ["```python\ndef f():\n\n    return 1\n```\n\n", "Done."]),
        ("paragraph", ["Code:\n\n", "```python\nx = 1\n\ny = 2"]),
        ("line", ["\n\na\n", "  b\n\n", "c"]),
        ("line", ["```python\nx = 1\nprint(x)```\n", "So.\n", "Then."]),
        ("line", ["We have\n", "\\[\nx = 1 \\\\[2pt]\ny = 2\n\\]\n", "so"]),
        ("line", ["\\begin{align*}\nx &= 1\n\\end{align*}\n", "so"]),
        ("line", ["She has $5\n", "He has 2*3=$<<2*3=6>>6\n", "They have $11\n", "A: 11"]),
        ("line", ["An unclosed \\[ opens nothing\n", "at all"]),
        ("sentence", ["It is 3.14 wide. ", "Is it? ", "Yes! ", "Done."]),
        ("sentence", ["It costs $5. ", "He pays $7.50. ", "So $x$ is 1."]),
        ("sentence", ["That is 5$. ", "Or 7$."]),
        ("sentence", ["It costs $ 5. ", "He pays $ 7."]),
        ("sentence", ["So $x = 1. Y$ holds. ", "And \\(a. B\\) too. ", "And $ p. Q $ too."]),
        ("sentence", ["Then $x = 1.$ ", "Next \\(y = 2.\\) ", "End."]),
        ("sentence", ["Use `a. B` here. ", "\\boxed{\\text{St. Al. B}} it is."]),
        ("sentence", ["Mr. Li, e.g. at 4 p.m. today, has 5! = 120 ways... or so. ", "Fine."]),
        ("sentence", ["1. Add them.\n", "**Step 2.** Carry 3. ", "Stop."]),
        ("sentence", ["先加。", "再乘。"]),
        ("marker:<step>", ["a <step>\n", "$b <step> c$ <step> ", "d"]),
        ("marker:.*", ["a.*", "b"]),
    ],
)
def test_cuts(splitter, steps):
    assert split("".join(steps), splitter) == steps


@pytest.mark.parametrize("splitter", ["word", "marker:", "line:x", ""])
def test_an_unknown_splitter_is_refused(splitter):
    with pytest.raises(InputError, match="unknown splitter"):
        split("a", splitter)


def test_given_steps_are_located_in_order_and_cover_the_response():
    assert Rollout("Well: x\n\nx\n\ny!", ["x", "x \n", "y"]).spans == ((0, 9), (9, 12), (12, 14))
    assert Rollout(steps=["ab", "c"]).spans == ((0, 4), (4, 5))
    with pytest.raises(InputError, match="step 1"):
        locate(["b", "a"], "a b")
