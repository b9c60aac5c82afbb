"""Training on steps packed as a tree, against the same model on one row for each rated step.

An epoch row by row would take days on a CPU. So each side trains on a sample, spread evenly over its lengths, and is
credited with the rated steps that so many of its tokens hold on average in the whole file.
"""

from itertools import chain

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForTokenClassification

from benchmarks.race import Contender
from benchmarks.workload import TOO_SMALL_TO_LEARN, Workload, evenly, flops_a_token
from rewardhub.models.packing import token_count
from rewardhub.models.prm.model import Prm
from rewardhub.train.prm.data import RatedPack, pack_rated_steps, target_of
from rewardhub.train.prm.recipe import PrmRecipe
from rewardhub.train.processes import make_optimizer, start_accelerator


def prm_training(workload: Workload) -> None:
    recipe = PrmRecipe(data=["given"], base=workload.prm, dtype=workload.dtype, learning_rate=TOO_SMALL_TO_LEARN)
    accelerator, prm = start_accelerator(), Prm.load(workload.prm)
    plain = AutoModelForTokenClassification.from_pretrained(workload.prm, dtype=torch.float32).eval()
    flops = 3 * flops_a_token(plain)  # forward, and back to the inputs and to the weights
    steps = workload.rated_steps()
    packs = pack_rated_steps(prm, steps, recipe.pack_tokens, None)
    paths = prm.encode((step.problem, step.steps) for step in steps)
    some_packs = evenly(sorted(packs, key=_tokens), max(workload.size // 2, 1))
    some_rows = evenly(sorted(range(len(steps)), key=lambda row: token_count(paths[row])), workload.size)
    ours, theirs = make_optimizer(accelerator, prm.network, recipe), make_optimizer(accelerator, plain, recipe)
    prm.choose_kernel()

    def pack_losses(rated: RatedPack) -> torch.Tensor:
        logits = prm.logits(rated.pack, ours.model)[rated.ends]
        return cross_entropy(logits, logits.new_tensor(rated.targets), reduction="none")

    def row_loss(row: int) -> torch.Tensor:
        logits = theirs.model(torch.tensor([list(chain(*paths[row]))], device=accelerator.device), use_cache=False)
        return -logits.logits[0, -1].float().log_softmax(0)[steps[row].rating + 1]

    def packed_rows() -> list[float]:
        """The other side's rows, each packed with all the steps of its problem."""
        losses = []
        for row in some_rows:
            kin = [index for index, step in enumerate(steps) if step.problem == steps[row].problem]
            place = kin.index(row)
            pack = next(p for p in prm.pack([paths[i] for i in kin], recipe.pack_tokens) if place in p.segment_ends)
            with torch.no_grad():
                losses += pack_losses(RatedPack(pack, pack.segment_ends[place][-1:], [target_of(steps[row])])).tolist()
        return losses

    def train_packs() -> None:
        ours.update(some_packs, lambda rated: pack_losses(rated).sum())

    def train_rows() -> list[float]:
        losses: list[torch.Tensor] = []
        theirs.update(some_rows, lambda row: losses.append(row_loss(row)) or losses[-1])
        return [loss.item() for loss in losses]

    packed, unpacked = sum(map(_tokens, some_packs)), sum(token_count(paths[row]) for row in some_rows)
    shares = packed / sum(map(_tokens, packs)), unpacked / sum(map(token_count, paths))
    contenders = [
        Contender(
            "rewardhub",
            train_packs,
            len(steps) * shares[0],
            flops * packed,
            warm_up=lambda: train_packs() or packed_rows(),
        ),
        Contender("row by row", train_rows, len(steps) * shares[1], flops * unpacked),
    ]
    title = f"PRM training on {workload.name_of('PRM800K')}, {workload.dtype}"
    workload.race.run(title, "rated steps a second", contenders, {"float32": 1e-3, "bfloat16": 0.3}[workload.dtype])


def _tokens(rated: RatedPack) -> int:
    return len(rated.pack.token_ids)
