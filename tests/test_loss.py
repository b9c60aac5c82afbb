"""Our loss and gradients against TRL's GRPOTrainer on the same batch, and across ways of splitting a batch."""

import copy
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from helpers import ARCHITECTURES, flat, keeping_gradients, random_batch, tiny_lm
from pytest import approx
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from rewardhub.models.lora import add_lora, casting_frozen_weights_once, merged_weights
from rewardhub.rollout.sampler import Sample, pad
from rewardhub.train import logprobs
from rewardhub.train.learner import Learner
from rewardhub.train.logprobs import Logprobs
from rewardhub.train.loss import MicroBatch, grpo_loss
from rewardhub.train.optimize import start_accelerator
from rewardhub.train.recipe import TrainSettings

TEMPERATURE, CPU = 0.7, torch.device("cpu")


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def plain_logprobs(model, samples):
    def of(sample):
        logits = model(torch.tensor([sample.prompt + sample.response])).logits[0, len(sample.prompt) - 1 : -1]
        return (logits / TEMPERATURE).log_softmax(1)[range(len(sample.response)), sample.response]

    return torch.cat([of(sample) for sample in samples])


@pytest.mark.parametrize("kl", [0.0, 0.3])
@pytest.mark.parametrize(("average", "loss_type"), [("token", "dapo"), ("sequence", "grpo")])
def test_loss_and_gradients_equal_trls(tiny_base, tokenizer, tmp_path, average, loss_type, kl):
    model = AutoModelForCausalLM.from_pretrained(tiny_base).eval()
    samples, advantages = random_batch()
    batch = MicroBatch.of(samples, advantages, average, CPU)
    torch.manual_seed(0)
    current = Logprobs(model)(samples, TEMPERATURE)
    batch.old_logprobs = current.detach() + 0.4 * torch.randn_like(current)
    batch.reference_logprobs = current.detach() + 0.4 * torch.randn_like(current) if kl else None
    total, diagnostics = grpo_loss(current, batch, TrainSettings(steps=1, average=average, kl=kl))
    ours = total / batch.weights.sum()
    ours.backward()
    assert diagnostics["clip_rate"] > 0

    config = GRPOConfig(
        tmp_path,
        loss_type=loss_type,
        beta=kl,
        use_bias_correction_kl=False,
        temperature=TEMPERATURE,
        per_device_train_batch_size=6,
        num_generations=3,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    trainer = GRPOTrainer(
        tiny_base,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["a"]}),
        processing_class=tokenizer,
    )
    prompts, prompt_mask = pad([sample.prompt for sample in samples], "left", CPU)
    responses, mask = pad([sample.response for sample in samples], "right", CPU)

    def padded(values):
        return None if values is None else torch.zeros(mask.shape).masked_scatter(mask.bool(), values)

    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": prompt_mask,
        "completion_ids": responses,
        "completion_mask": mask,
        "advantages": padded(batch.advantages),
        "old_per_token_logps": padded(batch.old_logprobs),
        "ref_per_token_logps": padded(batch.reference_logprobs),
        "num_items_in_batch": mask.sum(),
    }
    theirs = trainer._compute_loss(trainer.model.eval(), inputs)
    theirs.backward()
    assert ours.item() == approx(theirs.item(), abs=1e-5)
    torch.testing.assert_close(gradient(model), gradient(trainer.model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_and_gradients_equal_a_plain_computation(architecture, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 7 * 40)
    model, plain, (samples, _) = tiny_lm(architecture), tiny_lm(architecture), random_batch()
    samples += [samples[0], replace(samples[0], response=[3]), replace(samples[0], response=[*range(40)] * 2)]
    ours = Logprobs(model)
    ours.recompute_layers()
    assert (ours.head is None) == (architecture == "bert")
    computed, expected = ours(samples, TEMPERATURE), plain_logprobs(plain, samples)
    torch.testing.assert_close(computed, expected, atol=1e-3, rtol=1e-4)
    for values in (computed, expected):
        values.sin().mean().backward()
    torch.testing.assert_close(gradient(model), gradient(plain), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(plain_logprobs(model, samples), expected)  # its own attention is back


def test_a_long_batch_keeps_no_logits_for_the_backward_pass_and_checkpointing_keeps_few_activations(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 50 * 5000)
    ours = Logprobs(tiny_lm("llama", vocab_size=5000))

    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            ours([Sample([1], [n] * 200, False) for n in range(4)], 1.0)
        return sum(sizes)

    assert (whole := kept()) < 800 * 5000 / 2
    ours.recompute_layers()
    assert kept() < whole / 4


def learn(model, batch=None, **settings):
    model = copy.deepcopy(model)
    learner = Learner(start_accelerator(), model, TrainSettings(steps=1, max_grad_norm=1e9, **settings), TEMPERATURE)
    with keeping_gradients():
        return learner.learn(*batch or random_batch()), model


def test_an_update_frees_its_gradients():
    model = tiny_lm("llama")
    assert Learner(start_accelerator(), model, TrainSettings(steps=1), 1.0).learn(*random_batch())["grad_norm"] > 0
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("average", ["token", "sequence"])
@pytest.mark.parametrize("taught", [(), (1, 4)])
def test_rows_without_advantages_are_not_computed_and_do_not_change_the_gradient(average, taught, monkeypatch):
    model, (samples, advantages), computed = tiny_lm("llama"), random_batch(), []
    advantages = [values * (row in taught) for row, values in enumerate(advantages)]
    forward = Logprobs.forward
    monkeypatch.setattr(Logprobs, "forward", lambda self, some, t: computed.extend(some) or forward(self, some, t))
    _, trained = learn(model, (samples, advantages), average=average)
    assert computed == ([samples[row] for row in taught] or [samples[0].cut(1)])
    whole = MicroBatch.of(samples, advantages, average, CPU)
    (-(plain_logprobs(model, samples) * whole.advantages * whole.weights).sum() / whole.weights.sum()).backward()
    torch.testing.assert_close(gradient(trained), gradient(model), atol=1e-5, rtol=1e-3)
    computed.clear()
    learn(model, (samples, advantages), kl=0.1)
    assert computed == 2 * samples  # by the reference and by the policy


def test_a_separate_sampler_is_corrected_for_by_a_capped_weight():
    model, sample = tiny_lm("llama"), Sample([1, 2], [3, 4, 5], False)
    own = plain_logprobs(model, [sample])
    sampled = replace(sample, logprobs=(own - torch.tensor([0.5, 1.5, 10.0]).log()).tolist())
    measures, trained = learn(model, ([sampled], [torch.ones(3).numpy()]), importance_cap=2)
    (-(own * torch.tensor([0.5, 1.5, 2.0])).mean()).backward()
    torch.testing.assert_close(gradient(trained), gradient(model), atol=1e-5, rtol=1e-3)
    assert (measures["importance_cap_rate"], measures["sampler_gap"]) == approx((1 / 3, 1.1337), abs=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])  # transposed weights; fused experts
def test_lora_changes_only_linear_layers_by_a_low_rank_and_merges_exactly(architecture):
    model, (samples, _) = tiny_lm(architecture), random_batch()
    _, trained = learn(model, lora_rank=2, learning_rate=0.05, gradient_checkpointing=True)
    before, after = copy.deepcopy(model.state_dict()), merged_weights(trained)
    changes = {name: after[name] - before[name] for name in before if not after[name].equal(before[name])}
    assert changes and all("attn" in name or "mlp" in name for name in changes)
    assert {int(torch.linalg.matrix_rank(change, rtol=1e-3)) for change in changes.values()} == {2}
    model.load_state_dict(after)
    torch.testing.assert_close(plain_logprobs(model, samples), plain_logprobs(trained, samples), atol=1e-3, rtol=1e-4)


def test_sampling_casts_a_frozen_weight_once_and_leaves_it_frozen():
    add_lora(model := tiny_lm("llama"), 2)
    trained = [parameter.requires_grad for parameter in model.parameters()]
    profile = torch.profiler.profile(record_shapes=True)
    with torch.no_grad(), torch.autocast("cpu"), casting_frozen_weights_once(model), profile:
        for _ in range(3):
            model(torch.tensor([[1]]))
    assert sum(e.name == "aten::_to_copy" and e.input_shapes[0] == [40, 32] for e in profile.events()) == 1
    assert [parameter.requires_grad for parameter in model.parameters()] == trained


def test_bfloat16_keeps_an_update_that_it_could_not_hold():
    model = tiny_lm("llama")
    _, trained = learn(model, dtype="bfloat16", learning_rate=1e-6)
    assert (flat(trained.state_dict()) != flat(model.state_dict())).float().mean() > 0.9


@pytest.mark.parametrize("average", ["token", "sequence"])
@pytest.mark.parametrize("base", ["tiny_base", "lab_policy"])  # rotary and absolute positions
def test_micro_batches_and_their_padding_do_not_change_the_gradient(request, base, average):
    model = AutoModelForCausalLM.from_pretrained(request.getfixturevalue(base)).eval()
    (whole, whole_model), *splits = (learn(model, average=average, micro_batch_size=size) for size in (6, 4, 1))
    for measures, split_model in splits:
        assert measures["loss"] == approx(whole["loss"], abs=1e-5)
        torch.testing.assert_close(gradient(split_model), gradient(whole_model), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("setting", [{"epochs": 2}, {"minibatches": 2}])
def test_later_updates_are_measured_against_the_policy_that_sampled(lab_policy, setting):
    model = AutoModelForCausalLM.from_pretrained(lab_policy).eval()
    once, _ = learn(model, learning_rate=0.01, kl=0.1)
    several, _ = learn(model, learning_rate=0.01, kl=0.1, **setting)
    assert (once["clip_rate"], once["kl"]) == approx((0, 0), abs=1e-6)
    assert several["clip_rate"] > 0
    assert several["kl"] > 0
