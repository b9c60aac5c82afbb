"""What a vLLM server can take, which decides the form in which it is sent weights."""

from dataclasses import dataclass
from typing import Self

from rewardhub.errors import RewardHubError
from rewardhub.plumbing.config import Dtype
from rewardhub.rollout.vllm.connection import Connection


@dataclass(frozen=True)
class ServerInfo:
    """A server's configuration, as far as the trainer needs it.

    Attributes:
        dtype: The precision in which to send it weights.
        max_lora_rank: The largest adapter that it loads while it runs, or 0 if it loads none.
        is_on_one_host: Whether its workers are known to run on the host that answers its requests.
    """

    dtype: Dtype
    max_lora_rank: int = 0
    is_on_one_host: bool = False

    @classmethod
    def ask(cls, connection: Connection, trainer_dtype: Dtype) -> Self:
        """Return what the server reports. If it reports nothing, assume the trainer's precision and no more."""
        try:
            report = connection.get("/server_info?config_format=json")
            config = report["vllm_config"]
            lora, parallel = config["lora_config"], config["parallel_config"]
            loads_adapters = lora and report["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
            return cls(
                # A float16 server gets float32, because bfloat16 has fewer digits than it keeps.
                dtype="bfloat16" if config["model_config"]["dtype"].endswith("bfloat16") else "float32",
                max_lora_rank=lora["max_lora_rank"] if loads_adapters else 0,
                is_on_one_host=(
                    parallel["nnodes"] == 1
                    and parallel["data_parallel_size_local"] == parallel["data_parallel_size"]
                    and "ray" not in (parallel["distributed_executor_backend"], parallel["data_parallel_backend"])
                ),
            )
        except (RewardHubError, KeyError, TypeError, ValueError):
            return cls(trainer_dtype)
