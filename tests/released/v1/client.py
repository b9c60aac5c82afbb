"""A user's program, written against the public API of rewardhub 0.1.0. It must keep working without edits.

Run `python client.py HOST:PORT` in this folder, against a server that holds math, prm and client:Brevity. It prints
what it got as JSON.
"""

import asyncio
import json
import sys

import numpy as np
from transformers import AutoTokenizer

from rewardhub import (
    Abstention,
    AsyncClient,
    Client,
    Credit,
    CustomScorer,
    FirstMistake,
    Group,
    Kind,
    Reason,
    RewardHubError,
    RewardSource,
    Rollout,
    Rule,
    Scalar,
    ScorerInfo,
    StepScores,
    rollout_scores,
    standardize,
)

PROBLEM = "Start at 3 and add 4 5 modulo 31"
RESPONSES = ["3 + 4 = 7\n7 + 5 = 12\n#### 12", "3 + 4 = 8\n8 + 5 = 13\n#### 13", "3 + 4 = 7\n7 + 5"]
TRUNCATED = [False, False, True]


class Brevity(CustomScorer):
    info = ScorerInfo(Kind.SCALAR)
    cost: float = 0.01

    def score(self, group):
        return [Scalar(-self.cost * len(rollout.response)) for rollout in group.rollouts]


class Fading(Rule):
    decay: float = 0.9

    def assign(self, episodes):
        advantages = []
        for score, episode in zip(standardize(rollout_scores(episodes)), episodes, strict=True):
            tokens_left = np.arange(episode.length)[::-1]
            advantages.append(score * self.decay**tokens_left)
        return Credit(advantages)


class EpisodeReader(Rule):
    """Makes every public field of an episode count towards the advantages."""

    def uses_outcomes(self):
        return True

    def assign(self, episodes):
        advantages = []
        for episode in episodes:
            step_scores = np.array(episode.result.step_scores)[episode.token_steps]
            advantages.append(step_scores + 10 * bool(episode.outcome) + 100 * episode.truncated)
        return Credit(advantages)


def describe(result):
    match result:
        case Abstention(reason=reason):
            return {"abstained": Reason(reason).value}
        case StepScores():
            return {"score": result.score, "step_scores": result.step_scores, "spans": result.spans}
        case FirstMistake():
            return {"score": result.score, "first_mistake": result.first_mistake}
        case Scalar(score=score):
            return {"score": score}


def advantages_from(source):
    token_ids = [source.tokenizer.encode(response) for response in RESPONSES]
    rewards = source([Group(PROBLEM, answer="12")], [token_ids], [TRUNCATED])
    [rewarded] = rewards.groups
    return {
        "token_ids": rewarded.token_ids,
        "advantages": [values.tolist() for values in rewarded.advantages],
        "responses": [rollout.response for rollout in rewarded.group.rollouts],
        "results": [describe(result) for result in rewarded.results],
        "accuracy": rewards.metrics["accuracy"],
    }


async def score_asynchronously(address, group):
    async with AsyncClient(address, timeout=120) as client:
        [results] = await client.score("prm", [group], aggregation="mean")
    return [describe(result) for result in results]


def main(address):
    tokenizer = AutoTokenizer.from_pretrained("policy")
    rollouts = [Rollout(RESPONSES[0]), Rollout(steps=RESPONSES[1].splitlines()), Rollout("")]
    group = Group(PROBLEM, rollouts, answer="12")
    found = {"async": asyncio.run(score_asynchronously(address, group))}

    with Client(address, timeout=120, concurrency=2) as client:
        for name in ("math", "prm", "client:Brevity"):
            info = client.info(name)
            [results] = client.stream(name, [group], reproducible=True)
            found[name] = {
                "kind": info.kind.value,
                "is_verifier": info.is_verifier,
                "results": [describe(result) for result in results],
            }
        found["outcome"] = advantages_from(RewardSource(client, tokenizer, "math"))
        found["step"] = advantages_from(RewardSource(client, tokenizer, "prm", "step", verifier="math"))
        fading = RewardSource(
            client, tokenizer, "client:Brevity", "client:Fading", options={"decay": 0.5}, verifier="math"
        )
        found["fading"] = advantages_from(fading)
        reader = RewardSource(client, tokenizer, "prm", "client:EpisodeReader", verifier="math")
        found["episodes"] = advantages_from(reader)
        try:
            client.score("absent", [group])
        except RewardHubError:
            found["refused_an_unknown_scorer"] = True
    return found


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
