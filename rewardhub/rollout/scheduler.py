"""Continuous batching: a finished rollout's place goes to a waiting one, and a group shares its prompt's region."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rewardhub.rollout.decoder import Decoder, Start
from rewardhub.rollout.draws import stream

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    """A rollout to sample."""

    prompt: Prompt
    seed: int
    limit: int  # the most tokens that it may write


Finished = tuple[int, list[int], list[float]]  # a request's index, its tokens and their log-probabilities


class Scheduler:
    """Runs requests through a decoder, in order. Those of one prompt should be neighbours.

    The host looks for finished rollouts after every `steps_between_looks` steps.
    """

    def __init__(self, decoder: Decoder, requests: Sequence[Request], steps_between_looks: int) -> None:
        self._decoder, self._requests, self._steps = decoder, requests, steps_between_looks
        self._waiting = deque(range(len(requests)))
        self._running: dict[int, int] = {}  # the request in each place that is taken
        self._free_places = deque(range(decoder.room.places))
        self._free_regions = deque(range(decoder.room.prompts))
        self._region_of: dict[int, int] = {}  # for each run of neighbours with one prompt, while it has a region
        self._run_of = _runs(requests)
        self._unfinished = Counter(self._run_of)
        self._unread = deque(dict(zip(self._run_of, (request.prompt for request in requests), strict=True)).items())

    def __iter__(self) -> Iterator[Finished]:
        while self._waiting or self._running:
            self._fill_places()
            places = list(self._running)
            self._decoder.advance(places, self._steps)
            for place, (tokens, logprobs) in self._decoder.finished(places).items():
                index = self._running.pop(place)
                self._free_places.append(place)
                self._release(self._run_of[index])
                yield index, tokens, logprobs

    def _fill_places(self) -> None:
        starts = []
        while self._waiting and self._free_places:
            index, place = self._waiting.popleft(), self._free_places.popleft()
            if self._run_of[index] not in self._region_of:
                self._read_prompts()
            request, region = self._requests[index], self._region_of[self._run_of[index]]
            randoms = stream(request.seed, self._decoder.room.max_tokens)
            starts.append(Start(place, region, request.prompt, randoms, request.limit))
            self._running[place] = index
        if starts:
            self._decoder.start(starts)

    def _read_prompts(self) -> None:
        """Fill every free region with one of the next prompts, since one large pass is faster than many small."""
        prompts = {}
        while self._unread and self._free_regions:
            (run, prompt), region = self._unread.popleft(), self._free_regions.popleft()
            self._region_of[run], prompts[region] = region, prompt
        self._decoder.prefill(prompts)

    def _release(self, run: int) -> None:
        self._unfinished[run] -= 1
        if not self._unfinished[run]:
            self._free_regions.append(self._region_of.pop(run))


def prompt_count(requests: Sequence[Request]) -> int:
    """Count the prompts that these requests need computed."""
    return len(set(_runs(requests)))


def _runs(requests: Sequence[Request]) -> list[int]:
    """Number the runs of neighbouring requests that have one prompt, and return each request's."""
    runs = [0]
    for before, request in zip(requests, islice(requests, 1, None), strict=False):
        runs.append(runs[-1] + (request.prompt != before.prompt))
    return runs[: len(requests)]
