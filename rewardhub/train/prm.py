"""Trains a step classifier on rated steps."""

import hashlib
import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from pydantic import Field
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy

from rewardhub.data.step_labels import RatedStep, read_rated_steps
from rewardhub.errors import InputError
from rewardhub.pretrained import revision_of
from rewardhub.prm.format import CLASSES
from rewardhub.prm.model import Prm
from rewardhub.prm.packing import Pack, token_count
from rewardhub.steps import Splitter
from rewardhub.train.lora import add_lora, merged_weights
from rewardhub.train.optimize import Optimizer, OptimizerSettings, start_accelerator
from rewardhub.train.recompute import recompute_layers
from rewardhub.train.run_folder import check_out, run_folder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 20


class PrmRecipe(OptimizerSettings):
    data: list[str] = Field(min_length=1)
    base: str
    test: list[str] = Field(default_factory=list)  # measured once, at the end
    splitter: Splitter = "line"  # how the server is to split rollouts for this PRM
    validation_share: float = Field(0.05, ge=0, lt=1)  # of the problems
    epochs: int = Field(1, ge=1)
    learning_rate: float = Field(2e-5, gt=0)
    warmup_share: float = Field(0.05, ge=0, le=1)
    pack_tokens: int = Field(2048, ge=0)
    packs_per_update: int = Field(4, ge=1)  # on each process
    max_tokens: int | None = Field(None, gt=0)  # train only on steps that end within this many tokens
    layers: int | None = Field(None, gt=0)  # keep only the base's first layers
    frozen_layers: int = Field(0, ge=0)  # leave the first layers, and the embeddings, as they are
    seed: int = 0


@dataclass(frozen=True)
class RatedPack:
    pack: Pack
    ends: list[int]  # where each rated step is read
    classes: list[int]


def split_by_problem(
    steps: Sequence[RatedStep], validation_share: float, seed: int
) -> tuple[list[RatedStep], list[RatedStep]]:
    """Steps of one problem share their text, so a split by row would leak it into validation."""
    problems = sorted({step.problem for step in steps})
    count = min(math.ceil(validation_share * len(problems)), len(problems) - 1)
    held_out = set(random.Random(seed).sample(problems, count))
    return [s for s in steps if s.problem not in held_out], [s for s in steps if s.problem in held_out]


def pack_rated_steps(prm: Prm, steps: Sequence[RatedStep], pack_tokens: int, max_tokens: int | None) -> list[RatedPack]:
    limit = min(max_tokens or math.inf, prm.format.max_tokens)
    paths = prm.encode((step.problem, step.steps) for step in steps)
    kept = [(path, step.rating + 1) for path, step in zip(paths, steps, strict=True) if token_count(path) <= limit]
    if len(kept) < len(steps):
        log.warning("left out %d steps that end past %d tokens", len(steps) - len(kept), limit)
    return [
        RatedPack(pack, [ends[-1] for ends in pack.segment_ends.values()], [kept[i][1] for i in pack.segment_ends])
        for pack in prm.pack([path for path, _ in kept], pack_tokens)
    ]


def train_prm(recipe: PrmRecipe, out: Path, resume: bool = False) -> dict[str, Any]:
    """Write a checkpoint into `out`, and return its measures on the validation and test steps."""
    if finished := check_out(out, recipe, resume):
        return finished
    started = time.monotonic()
    accelerator = start_accelerator()
    train, validation = split_by_problem(read_rated_steps(recipe.data), recipe.validation_share, recipe.seed)
    test = read_rated_steps(recipe.test)
    if leaked := {step.problem for step in test} & {step.problem for step in train}:
        log.warning("%d test problems are in the training data too", len(leaked))

    torch.manual_seed(recipe.seed)
    prm = Prm.from_base(recipe.base, recipe.splitter, recipe.layers)
    train_packs = pack_rated_steps(prm, train, recipe.pack_tokens, recipe.max_tokens)
    validation_packs, test_packs = (pack_rated_steps(prm, s, recipe.pack_tokens, None) for s in (validation, test))
    if len(train_packs) < accelerator.num_processes:
        raise InputError(f"too little to train on: {len(train_packs)} packs of steps within max_tokens")
    tokens = sum(len(rated.pack.token_ids) for rated in train_packs)
    steps = sum(len(rated.ends) for rated in train_packs)
    log.info("training on %s steps: %s tokens in %s packs", *(f"{n:,}" for n in (steps, tokens, len(train_packs))))

    prm.rule_out(set(range(len(CLASSES))) - {label for rated in train_packs for label in rated.classes})
    _choose_trainable(prm.network.train(), recipe)
    optimizer = Optimizer(accelerator, prm.network, recipe)
    data_digest = hashlib.sha256(repr([(r.pack.token_ids, r.classes) for r in train_packs]).encode()).hexdigest()[:16]
    with run_folder(
        out, recipe, accelerator, base_revision=revision_of(recipe.base), data_digest=data_digest
    ) as folder:
        updates_per_epoch = max(1, len(train_packs) // (recipe.packs_per_update * accelerator.num_processes))
        updates, done = recipe.epochs * updates_per_epoch, folder.resume(optimizer)
        # One normaliser for the run gives every rated step the same weight, however full its update is.
        loss_share = partial(_loss_share, prm, optimizer.model, steps / updates_per_epoch)
        filler = RatedPack(Pack([0], [0]), [], [])

        order, progress = random.Random(recipe.seed), _Progress(updates, done)
        for update in range(1, updates + 1):
            epoch, index = (update - 1) // updates_per_epoch + 1, (update - 1) % updates_per_epoch
            if index == 0:
                order.shuffle(train_packs)
            if update <= done:
                continue
            mine = train_packs[index::updates_per_epoch][accelerator.process_index :: accelerator.num_processes]
            rate = _rate(update - 1, updates, recipe.warmup_share)
            measures = optimizer.update(optimizer.padded(mine, filler), loss_share, rate)
            progress.advance(measures["loss"])
            folder.append("metrics.jsonl", [{"update": update, "epoch": epoch, **measures}])
            if validation_packs and update % updates_per_epoch == 0:
                optimizer.gather()
                validated = _evaluate(accelerator, prm, recipe, validation_packs)
                folder.append("validation.jsonl", [{"epoch": epoch, **validated}])
                log.info("epoch %d, validation: %s", epoch, validated)
            if recipe.save_every and update % recipe.save_every == 0 and update < updates:
                folder.save_state(update, optimizer)

        optimizer.gather()
        if accelerator.is_main_process:
            with folder.writing("model.safetensors"):
                prm.save(out, merged_weights(prm.network))
        summary: dict[str, Any] = {"train": {"steps": steps, "tokens": tokens}}
        if validation_packs:
            summary["validation"] = validated
        if test_packs:
            summary["test"] = _evaluate(accelerator, prm, recipe, test_packs)
        summary["seconds"] = time.monotonic() - started
        folder.finish(summary)
    return summary


def _choose_trainable(network: Any, recipe: PrmRecipe) -> None:
    if recipe.gradient_checkpointing:
        recompute_layers(network)
    if recipe.lora_rank:
        heads = [name for name, _ in network.named_children() if name in ("score", "classifier")]
        add_lora(network, recipe.lora_rank, heads)
    if recipe.frozen_layers:
        depth = network.config.num_hidden_layers
        if recipe.frozen_layers > depth:
            raise InputError(f"frozen_layers: the model has only {depth} layers")
        layers = next(m for m in network.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth)
        embeddings = [module for module in network.modules() if isinstance(module, torch.nn.Embedding)]
        for module in (*embeddings, *layers[: recipe.frozen_layers]):
            module.requires_grad_(False)


def _rate(done: int, updates: int, warmup_share: float) -> float:
    """The learning rate's factor: it rises from 0, and then falls to it."""
    warmup = int(warmup_share * updates)
    return done / warmup if done < warmup else (updates - done) / (updates - warmup)


def _loss_share(prm: Prm, model: Any, normaliser: float, rated: RatedPack) -> torch.Tensor:
    logits = prm.logits(rated.pack, model)[rated.ends]
    classes = torch.tensor(rated.classes, dtype=torch.long, device=logits.device)
    return cross_entropy(logits, classes, reduction="sum") / normaliser


@torch.no_grad()
def _evaluate(accelerator: Accelerator, prm: Prm, recipe: PrmRecipe, packs: list[RatedPack]) -> dict[str, Any]:
    home = prm.network.device  # under ZeRO 3 this is a spare copy, on the host
    prm.network.eval().to(accelerator.device)
    with recipe.autocast(accelerator.device):
        mine = [
            (prm.logits(rated.pack)[rated.ends].cpu(), rated.classes)
            for rated in packs[accelerator.process_index :: accelerator.num_processes]
        ]
    prm.network.train().to(home)
    everyone = gather_object(mine)
    logits = torch.cat([logits for logits, _ in everyone])
    classes = torch.tensor([label for _, labels in everyone for label in labels])
    bad = CLASSES.index("bad")
    is_bad = classes == bad
    return {
        "steps": len(classes),
        "loss": cross_entropy(logits, classes).item(),
        "accuracy": (logits.argmax(-1) == classes).double().mean().item(),
        "bad_step_auroc": roc_auc_score(is_bad, logits.softmax(-1)[:, bad]) if len(is_bad.unique()) == 2 else None,
    }


class _Progress:
    """Log lines rather than a bar, since training runs mostly write to a file."""

    def __init__(self, updates: int, done: int) -> None:
        self._updates, self._done, self._first = updates, done, done + 1
        self._losses: list[float] = []
        self._started = self._reported = time.monotonic()

    def advance(self, loss: float) -> None:
        self._done += 1
        self._losses.append(loss)
        now = time.monotonic()
        if self._done in (self._first, self._updates) or now - self._reported > _SECONDS_BETWEEN_REPORTS:
            minutes_left = (now - self._started) / (self._done - self._first + 1) * (self._updates - self._done) / 60
            mean_loss = sum(self._losses) / len(self._losses)
            log.info("update %d/%d, loss %.3f, %.1f min left", self._done, self._updates, mean_loss, minutes_left)
            self._losses, self._reported = [], now
