"""The trainer's processes, of which only the main one controls the server."""

import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from rewardhub.errors import InputError, RewardHubError
from rewardhub.rollout.vllm.settings import VllmSettings

Result = TypeVar("Result")


def on_main(accelerator: Accelerator, action: Callable[[], Result]) -> Result:
    """Run `action` on the main process once all have arrived, and give every process its result or its error."""
    accelerator.wait_for_everyone()
    outcome: list[Any] = [None, None]
    if accelerator.is_main_process:
        try:
            outcome[0] = action()
        except RewardHubError as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise failure
    return result


def server_gpus(accelerator: Accelerator, settings: VllmSettings) -> list[str]:
    """Return the GPUs of a managed server, as CUDA_VISIBLE_DEVICES names them, or refuse the layout."""
    places = gather_object([(socket.gethostname(), _own_gpu(accelerator))])
    if len({host for host, _ in places}) > 1:
        raise InputError(
            "sampling.vllm.devices does not support a trainer on several nodes: "
            "start vLLM yourself, and set sampling.vllm.url"
        )
    trainers = list(dict.fromkeys(gpu for _, gpu in places if gpu is not None))
    if isinstance(settings.devices, list):
        spare = [str(number) for number in settings.devices]
        if taken := [gpu for gpu in spare if gpu in trainers]:
            raise InputError(
                f"sampling.vllm.devices lists GPU {taken[0]}, which the trainer uses: "
                'list spare GPUs, launch fewer processes, or set it to "shared"'
            )
        return spare
    if max(len(trainers), 1) % settings.tensor_parallel:
        raise InputError(f"the trainer has {len(trainers)} GPUs, which is no multiple of sampling.vllm.tensor_parallel")
    return trainers


def _own_gpu(accelerator: Accelerator) -> str | None:
    if accelerator.device.type != "cuda":
        return None
    index, visible = accelerator.device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)
