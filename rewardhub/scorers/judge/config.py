"""The `judge` type in a server config."""

from rewardhub.scorers.base import Scorer, ScorerConfig
from rewardhub.scorers.cache import Cache
from rewardhub.scorers.judge.settings import JudgeSettings


class JudgeConfig(JudgeSettings, ScorerConfig):
    def build(self, cache: Cache) -> Scorer:
        from rewardhub.scorers.judge.scorer import Judge  # here, so that checking a config needs no `openai`

        return Judge(self, cache)
