"""The settings of sampling through vLLM."""

from pathlib import Path

from pydantic import Field

from rewardhub.plumbing.config import Incidental, Settings


class VllmSettings(Settings):
    url: Incidental[str] = Field(pattern=r"^https?://")  # a server of the policy's model, for this run alone
    weights_dir: Incidental[Path | None] = None  # where weights are handed over; by default the run's folder
    # The most that it may differ from the trainer, as a mean over tokens.
    max_logprob_gap: Incidental[float] = Field(0.2, gt=0)
    seeded: bool = True  # sends a seed with each request
    concurrency: Incidental[int] = Field(256, ge=1)  # groups in flight for each process
    timeout: Incidental[float] = Field(3600.0, gt=0)  # seconds for one group
