"""The two views of a response's tokens: the text that a scorer sees, and the episode that a credit rule sees."""

from rewardhub.credit.base import Episode
from rewardhub.text.align import Tokenized
from rewardhub.types import Result, Rollout, spans_of


def rollout_of(tokens: Tokenized, truncated: bool) -> Rollout:
    """Return the text that a scorer reads."""
    return Rollout(tokens.text, truncated=bool(truncated))


def episode_of(rollout: Rollout, tokens: Tokenized, result: Result, outcome: bool | None) -> Episode:
    """Return what a rule reads: the scorer's result, the verifier's outcome, and each token's step."""
    return Episode(result, tokens.token_steps(spans_of(result)), outcome, rollout.truncated)
