"""What a training run asks of its vLLM server."""

from dataclasses import dataclass

from rewardhub.plumbing.config import Dtype


@dataclass(frozen=True)
class Workload:
    """The facts about a run from which its server is started and checked.

    Attributes:
        model: The policy's folder, or its name on the Hub.
        dtype: The trainer's precision.
        lora_rank: The rank of the adapter, or 0 if the weights themselves are trained.
        end_ids: The tokens that end a response.
        context_length: The most tokens in a prompt and its response.
        temperature: The temperature of training's rollouts.
        prompt: One of the run's prompts, on which the server is compared with the trainer.
        seed: The run's seed, which decides the samples of requests that carry none.
    """

    model: str
    dtype: Dtype
    lora_rank: int
    end_ids: list[int]
    context_length: int
    temperature: float
    prompt: list[int]
    seed: int
