import numpy as np
import pytest

from rewardhub.rollout.trajectory import Ending, Trajectory, Turn

TURNS = Turn("assistant", 0, 2), Turn("tool", 2, 4), Turn("assistant", 4, 5)


def test_a_plain_response_is_one_turn_of_the_policys():
    plain = Trajectory([1], [2, 3])
    assert (plain.turns, plain.loss_mask.tolist(), plain.truncated) == ((Turn("assistant", 0, 2),), [1, 1], False)


def test_a_cut_shortens_everything_that_is_per_token():
    whole = Trajectory([1], [2, 3, 4, 5, 6], logprobs=[-1, -2, 0, 0, -3], turns=TURNS, advantages=np.arange(5.0))
    cut = whole.cut(3)
    assert (whole.loss_mask.tolist(), cut.loss_mask.tolist()) == ([1, 1, 0, 0, 1], [1, 1, 0])
    assert (cut.response, cut.logprobs, cut.advantages.tolist()) == ([2, 3, 4], [-1, -2, 0], [0, 1, 2])
    assert (cut.ending, whole.cut(5).ending) == (Ending.LENGTH_LIMIT, Ending.END_TOKEN)


@pytest.mark.parametrize(
    "fields", [{"turns": TURNS[:2]}, {"turns": TURNS[::2]}, {"logprobs": [0]}, {"advantages": [0]}]
)
def test_fields_that_do_not_match_the_response_are_refused(fields):
    with pytest.raises(ValueError, match="response of 5 tokens"):
        Trajectory([1], [2, 3, 4, 5, 6], **fields)
