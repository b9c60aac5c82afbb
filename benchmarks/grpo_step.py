"""A whole step (sample, reward, update) against TRL's GRPOTrainer, with the same prompts, limits and micro-batches.

Every second rollout is rewarded, so no group is flat and we skip no row.
"""

import threading
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any

import torch
from datasets import Dataset
from rewardhub.train.rollouts import Rollouts
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.race import Contender
from benchmarks.workload import TOO_SMALL_TO_LEARN, Workload, flops_a_token
from rewardhub import Client, Group, Scalar
from rewardhub.rewards.signal import Signal
from rewardhub.rollout.policy import Policy
from rewardhub.rollout.trajectory import Trajectory
from rewardhub.scorers.base import Scorer
from rewardhub.server.config import LoadedScorers
from rewardhub.server.run import background_server
from rewardhub.train.learner import Learner
from rewardhub.train.processes import start_accelerator
from rewardhub.train.recipe import Recipe
from rewardhub.types import GroupResults, Kind, ScorerInfo

_GROUP_SIZE, _NO_CLIPPING = 8, 1e9


class _Alternating(Scorer):
    info = ScorerInfo(Kind.SCALAR, is_verifier=True)

    async def score(self, group: Group) -> GroupResults:
        return GroupResults([Scalar(index % 2) for index in range(len(group.rollouts))])


class _SteppedTrl(GRPOTrainer):
    """Its own training loop, on a thread that waits before each step."""

    def __init__(self, recipe: Recipe, problems: list[Group], workload: Workload) -> None:
        sampling, size = recipe.sampling, recipe.train.micro_batch_size
        config = GRPOConfig(
            str(workload.folder / "trl"),
            model_init_kwargs={"dtype": torch.float32},
            max_steps=recipe.train.steps,
            learning_rate=TOO_SMALL_TO_LEARN,
            max_grad_norm=_NO_CLIPPING,
            num_generations=sampling.group_size,
            max_completion_length=sampling.max_tokens,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=sampling.problems * sampling.group_size // size,
            activation_checkpointing=False,
            bf16=workload.dtype == "bfloat16",
            use_cpu=workload.device == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        prompts = [[{"role": "user", "content": p.problem}] if recipe.policy.chat else p.problem for p in problems]
        super().__init__(
            recipe.policy.model,
            reward_funcs=lambda completions, **_: [float(index % 2) for index in range(len(completions))],
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            callbacks=[gate := _Gate()],
        )
        self.remove_callback(PrinterCallback)
        self.gate, self._autocast = gate, recipe.train.autocast
        threading.Thread(target=gate.serve, args=[self.train], daemon=True).start()

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        # By itself TRL would cast every weight anew for each token, which is no fair part of a comparison.
        with self._autocast(self.accelerator.device):
            self.batch = super()._generate_and_score_completions(inputs)
        return self.batch

    def last_batch(self) -> tuple[list[Trajectory], list[Any]]:
        prompts, responses = (
            [ids[mask.bool()].tolist() for ids, mask in zip(*pair, strict=True)]
            for pair in ((self.batch[f"{part}_ids"], self.batch[f"{part}_mask"]) for part in ("prompt", "completion"))
        )
        samples = [Trajectory(*pair, truncated=False) for pair in zip(prompts, responses, strict=True)]
        return samples, [
            a.cpu().repeat(len(r)).numpy() for a, r in zip(self.batch["advantages"], responses, strict=True)
        ]


class _Gate(TrainerCallback):
    def __init__(self) -> None:
        self._requests: SimpleQueue[Future[torch.Tensor]] = SimpleQueue()

    def step(self) -> torch.Tensor:
        self._requests.put(request := Future())
        return request.result()

    def serve(self, train: Any) -> None:
        self._request = self._requests.get()
        try:
            train()
        except Exception as error:
            self._request.set_exception(error)

    def on_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        self._gradient = _gradient_of_norms(model)

    def on_step_end(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._request.set_result(self._gradient)
        if state.global_step < state.max_steps:
            self._request = self._requests.get()


def grpo_step(workload: Workload) -> None:
    problems = workload.groups("GSM8K", max(workload.size // 8, 1))
    rollout_count = len(problems) * _GROUP_SIZE
    recipe = Recipe.model_validate(
        {
            "policy": {"model": workload.language_model, "chat": workload.model.endswith("-Instruct")},
            "data": {"train": "given"},
            "sampling": {"problems": len(problems), "group_size": _GROUP_SIZE, "max_tokens": 8 * workload.size}
            | {"batch_size": rollout_count},
            "reward": {"scorer": "alternating", "verifier": "alternating"},
            "train": {"steps": workload.rounds + 2, "dtype": workload.dtype, "micro_batch_size": _GROUP_SIZE}
            | {"learning_rate": TOO_SMALL_TO_LEARN, "max_grad_norm": _NO_CLIPPING},
        }
    )
    accelerator, policy, steps = start_accelerator(), Policy(recipe.policy), count(1)
    learner = Learner(accelerator, policy.model, recipe.train, recipe.sampling.temperature)
    rollouts, trl = Rollouts(accelerator, policy, recipe, None), _SteppedTrl(recipe, problems, workload)

    # The two sample different text, so their gradients are compared on a batch of TRL's.
    expected = trl.gate.step()
    gradients = [expected]
    with register_optimizer_step_pre_hook(lambda *_: gradients.append(_gradient_of_norms(policy.model))):
        learner.learn(*trl.last_batch())
    theirs, ours = (gradient / expected.abs().max() for gradient in gradients)
    flops = _flops_a_step(policy.model, trl.last_batch()[0])

    with background_server(LoadedScorers({"alternating": _Alternating()})) as address, Client(address) as hub:
        signal = Signal(hub, policy, recipe)

        def our_step() -> torch.Tensor:
            samples, rewards, _ = rollouts.for_step(next(steps), problems, signal)
            learner.learn(samples, [advantages for group in rewards.groups for advantages in group.advantages])
            return ours

        def trl_step() -> torch.Tensor:
            trl.gate.step()
            return theirs

        contenders = [Contender("rewardhub", our_step, rollout_count, flops), Contender("TRL", trl_step, rollout_count)]
        title = f"A GRPO step of {len(problems)} x {_GROUP_SIZE} rollouts of up to {recipe.sampling.max_tokens} tokens"
        tolerance = {"float32": 1e-3, "bfloat16": 0.2}[workload.dtype]
        workload.race.run(f"{title}, {workload.dtype}", "rollouts a second", contenders, tolerance)


def _flops_a_step(model: torch.nn.Module, samples: list[Trajectory]) -> int:
    """Sampling, forward, and back to the inputs and to the weights. Other steps' lengths differ a little."""
    prompts = {tuple(sample.prompt) for sample in samples}
    return 4 * flops_a_token(model) * (sum(map(len, prompts)) + sum(len(sample.response) for sample in samples))


def _gradient_of_norms(model: torch.nn.Module) -> torch.Tensor:
    """Few numbers, and from every layer."""
    return torch.cat([p.grad for p in model.parameters() if p.dim() == 1 and p.grad is not None]).cpu()
