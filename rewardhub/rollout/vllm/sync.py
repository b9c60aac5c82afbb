"""Keeping a vLLM server's weights those of the trainer."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from accelerate import Accelerator

from rewardhub.errors import InputError, RewardHubError
from rewardhub.plumbing.config import Dtype
from rewardhub.rollout.policy import PolicyText
from rewardhub.rollout.sampler import TrainingSampler, Weights
from rewardhub.rollout.settings import SamplingSettings
from rewardhub.rollout.trajectory import Trajectory
from rewardhub.rollout.vllm.client import VllmSampler
from rewardhub.rollout.vllm.settings import VllmSettings

_PROBE_TOKENS = 64
_RESET_PAUSES = (0, 0.1, 0.5, 2)
_VISIBLE_CHANGE = 0.05  # in mean log-probability: far more than bfloat16 weights could round away


@contextmanager
def synced_vllm(
    sampling: SamplingSettings,
    policy: PolicyText,
    prompts: Sequence[list[int]],
    max_tokens: int,
    dtype: Dtype,
    accelerator: Accelerator,
    out: Path,
) -> Iterator["SyncedVllm"]:
    """Connect to the server, and check that it can answer these prompts with up to `max_tokens` tokens."""
    assert sampling.vllm
    with closing(SyncedVllm(sampling.vllm, policy, prompts[0], dtype, accelerator, out)) as sampler:
        sampler.check_window(max(map(len, prompts)) + max_tokens)
        if sampling.temperature != 1:
            sampler.check_temperature()
        yield sampler


class SyncedVllm(VllmSampler, TrainingSampler):
    samples_during_updates = True

    def __init__(
        self,
        settings: VllmSettings,
        policy: PolicyText,
        prompt: list[int],
        dtype: Dtype,
        accelerator: Accelerator,
        out: Path,
    ) -> None:
        """`prompt` is the text on which the server is checked."""
        super().__init__(settings, policy.end_ids)
        self._dtype, self._accelerator, self._out = dtype, accelerator, out
        self._probe = Trajectory(prompt[:1], prompt[1:_PROBE_TOKENS] or prompt)
        self._last_change: tuple[list[float], list[float]] | None = None  # the probe's values, vLLM's and the trainer's

    def follow(self, weights: Weights, version: int) -> dict[str, float]:
        """Give vLLM the policy's weights, and stop unless it then has the trainer's log-probabilities."""
        started, expected = time.monotonic(), weights.logprobs([self._probe], 1.0)[0].tolist()
        self._send_weights(weights, self._settings.weights_dir or self._out)
        self._accelerator.wait_for_everyone()
        gap, self.version = self._check_weights(expected), version
        self._accelerator.wait_for_everyone()
        return {"sync_gap": gap, "sync_seconds": time.monotonic() - started}

    def _send_weights(self, weights: Weights, folder: Path) -> None:
        if not self._accelerator.is_main_process:
            weights.save(folder, self._dtype)
            return
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", "weights-", folder.resolve()) as written:
            weights.save(Path(written), self._dtype)
            self._call("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": written}})
        self._reset_prefix_cache()

    def _reset_prefix_cache(self) -> None:
        """Or a prompt seen before would keep the old weights' keys. vLLM refuses, with a 200, while any are in use."""
        for pause in _RESET_PAUSES:
            time.sleep(pause)
            reply = self._call("POST", "/reset_prefix_cache")
            if not reply.content or reply.json()["success"]:  # older versions answer with no body
                return
        raise RewardHubError(f"{self._url} cannot reset its prefix cache: it must serve this run alone")

    def _check_weights(self, expected: list[float]) -> float:
        probe = self._probe
        [choice] = self._complete(probe.prompt + probe.response, max_tokens=1, temperature=0, prompt_logprobs=0)
        places = zip(probe.response, choice["prompt_logprobs"][len(probe.prompt) :], strict=True)
        served = [top[str(token)]["logprob"] for token, top in places]
        self.check_gap(gap := _gap(served, expected), "after loading the policy's weights")
        # Updates are often smaller than that tolerance, so also see that vLLM moves when the trainer does.
        served_before, expected_before = self._last_change or (served, expected)
        change = _gap(expected, expected_before)
        if change > _VISIBLE_CHANGE and _gap(served, served_before) < change / 10:  # its rounding varies by batch
            raise RewardHubError(
                f"{self._url} keeps old weights: the policy's log-probabilities moved, and its did not"
            )
        if change > _VISIBLE_CHANGE or not self._last_change:
            self._last_change = served, expected
        return gap

    def check_gap(self, gap: float, when: str) -> None:
        if not gap <= self._settings.max_logprob_gap:
            raise RewardHubError(
                f"{when}, vLLM's log-probabilities differ from the trainer's by {gap:.2f} on average, above "
                f"sampling.vllm.max_logprob_gap. {self._url} must serve the same model, unquantised, for this run "
                "alone, and in the precision of train.dtype: bfloat16 rounds away updates that float32 sees"
            )

    def check_temperature(self) -> None:
        """By default vLLM reports log-probabilities before the temperature, and those are not the sampler's."""
        prompt = self._probe.prompt + self._probe.response[:2]  # too short for the next token to be certain
        tops = [self._complete(prompt, max_tokens=1, temperature=t, logprobs=1)[0]["logprobs"] for t in (0.5, 2.0)]
        cold, hot = (max(top["top_logprobs"][0].values()) for top in tops)
        if cold - hot < 1e-3:
            raise InputError("at a temperature other than 1, start vLLM with --logprobs-mode processed_logprobs")


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))
