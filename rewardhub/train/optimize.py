"""Optimiser updates from micro-batches: on one process, on several, or sharded by DeepSpeed."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from pydantic import Field
from transformers.integrations import unset_hf_deepspeed_config

from rewardhub.errors import InputError, RewardHubError
from rewardhub.models.loading import default_dtype
from rewardhub.plumbing.config import Dtype, Incidental, RunSettings

MicroBatch = TypeVar("MicroBatch")


class OptimizerSettings(RunSettings):
    learning_rate: float = Field(gt=0)
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: float = Field(1.0, gt=0)
    # Of the arithmetic; weights stay float32, or AdamW's small updates would round away.
    dtype: Dtype = Field(default_factory=default_dtype)
    lora_rank: int = Field(0, ge=0)  # 0 trains the weights themselves
    gradient_checkpointing: Incidental[bool] = False
    save_every: Incidental[int] = Field(0, ge=0)  # 0 saves only at the end

    def resolved(self, recorded: Mapping[str, Any]) -> Self:
        dtype = self.dtype if "dtype" in self.model_fields_set else recorded.get("dtype", self.dtype)
        return self.model_copy(update={"dtype": dtype})

    def decisive_values(self, replica: bool) -> dict[str, Any]:
        """Count the precision even at its default, since that depends on the machine."""
        return {"dtype": self.dtype}

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == "bfloat16")


def start_accelerator(trackers: Sequence[str] = (), out: Path | None = None) -> Accelerator:
    """Call this before loading any model."""
    for tracker in trackers:
        import_module(tracker)  # accelerate would leave a missing one out in silence
    has_gpu, shards = torch.cuda.is_available(), os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    if not has_gpu:  # or DeepSpeed, which accelerate imports wherever it is installed, warns on standard output
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if shards:
        import_module("deepspeed")
    handlers = [
        # One rank may wait for a judge long after the others.
        InitProcessGroupKwargs("gloo" if shards and not has_gpu else "nccl", timeout=timedelta(hours=6)),
        DistributedDataParallelKwargs(find_unused_parameters=True),  # such as a vision tower
    ]
    accelerator = Accelerator(
        cpu=not has_gpu and not shards,  # without it CPU ranks would each train alone; with it DeepSpeed is ignored
        mixed_precision="no",  # the recipe's dtype decides, and not the launcher
        kwargs_handlers=handlers,
        log_with=list(trackers) or None,
        project_dir=out,
    )
    unset_hf_deepspeed_config()  # or models would load in shards, whatever zero3_init_flag says; `Optimizer` shards
    return accelerator


class Autocast(torch.nn.Module):
    """Inside the forward pass, because DeepSpeed turns off an autocast that it finds around itself."""

    def __init__(self, network: torch.nn.Module, settings: OptimizerSettings) -> None:
        super().__init__()
        self.network, self._settings = network, settings

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        with self._settings.autocast(next(self.parameters()).device):
            return self.network(*inputs, **named_inputs)


class Optimizer:
    """Trains `network`, which stays whole so that one process can sample, evaluate or save without the others.

    ZeRO 3 therefore shards a copy, and `network` has the latest weights only after `gather`.
    Every process must make the same calls, to these methods and to `model`.
    """

    def __init__(self, accelerator: Accelerator, network: torch.nn.Module, settings: OptimizerSettings) -> None:
        self._accelerator, self._settings, self._whole = accelerator, settings, network
        self._plugin = accelerator.state.deepspeed_plugin
        if self._plugin:
            _configure_deepspeed(self._plugin.deepspeed_config, settings)
        self._trained = copy.deepcopy(network) if self._plugin and self._plugin.zero_stage == 3 else network
        if self._trained is network:
            network.to(accelerator.device)
        trainable = [parameter for parameter in self._trained.parameters() if parameter.requires_grad]
        adamw = torch.optim.AdamW(trainable, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)
        self.model, self._adamw = accelerator.prepare(Autocast(self._trained, settings), adamw)

    def padded(self, micro_batches: Sequence[MicroBatch], filler: MicroBatch) -> list[MicroBatch]:
        """At least one, and under DeepSpeed as many as on any other process, since each pass is a collective."""
        count = torch.tensor([max(len(micro_batches), 1)], device=self._accelerator.device)
        count = self._accelerator.gather(count).max() if self._plugin else count
        return [*micro_batches, *[filler] * (int(count) - len(micro_batches))]

    def update(
        self, micro_batches: Sequence[MicroBatch], loss_share: Callable[[MicroBatch], torch.Tensor], rate: float = 1.0
    ) -> dict[str, float]:
        """Step on the sum of `loss_share` over every process's `padded` micro-batches, at `rate` times the set rate."""
        accelerator = self._accelerator
        for group in self._adamw.param_groups:
            group["lr"] = rate * self._settings.learning_rate
        loss = torch.zeros((), device=accelerator.device)
        for number, micro_batch in enumerate(micro_batches, 1):
            accelerator.sync_gradients = number == len(micro_batches)  # DeepSpeed clips and steps in that backward
            with nullcontext() if accelerator.sync_gradients or self._plugin else accelerator.no_sync(self.model):
                share = loss_share(micro_batch)
                accelerator.backward(share * accelerator.num_processes)  # undoes the averaging over processes
            loss += share.detach()
        grad_norm = float(accelerator.clip_grad_norm_(self.model.parameters(), self._settings.max_grad_norm))
        total = accelerator.reduce(loss, "sum").item()
        if not (math.isfinite(total) and 0 <= grad_norm < math.inf):  # DeepSpeed reports such a norm as -1
            raise RewardHubError("the loss or its gradient is not finite; nothing of this update has been saved")
        self._adamw.step()
        self._adamw.zero_grad()  # sampling needs the room
        return {"loss": total, "grad_norm": grad_norm}

    @torch.no_grad()
    def gather(self) -> None:
        if self._trained is not self._whole:
            from deepspeed import zero

            for sharded, whole in zip(self._trained.parameters(), self._whole.parameters(), strict=True):
                if sharded.requires_grad:
                    with zero.GatheredParameters(sharded):
                        whole.copy_(sharded)

    def save(self, folder: Path) -> None:
        """The weights, AdamW's state and the random generators'."""
        self._accelerator.save_state(str(folder), safe_serialization=False)  # safetensors drops tied weights

    def load(self, folder: Path) -> None:
        self._accelerator.load_state(str(folder))
        self.gather()


def _configure_deepspeed(config: dict[str, Any], settings: OptimizerSettings) -> None:
    for key in ("fp16", "bf16", "torch_autocast"):
        if config.get(key, {}).get("enabled") is True:
            raise InputError(f"the DeepSpeed config enables {key}: leave that out, and set the recipe's dtype")
    if config["zero_optimization"]["stage"] not in (2, 3):
        raise InputError("DeepSpeed's zero_stage must be 2 or 3; for neither, launch without DeepSpeed")
    # `update` marks the end of each accumulation itself, since the number of micro-batches varies.
    sizes = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    config.update(sizes, gradient_clipping=settings.max_grad_norm)
