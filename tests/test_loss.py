"""Our loss and gradients against TRL's GRPOTrainer on the same batch, and across ways of splitting a batch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from helpers import ARCHITECTURES, PACKED, fast_logprobs, flat, keeping_gradients, random_batch, tiny_lm
from peft import PeftModel
from pytest import approx
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from rewardhub.models.logprobs import LOGITS_AT_ONCE, Logprobs, pad
from rewardhub.models.lora import merged
from rewardhub.rollout.trajectory import Trajectory, Turn
from rewardhub.train.learner import Learner
from rewardhub.train.loss import MicroBatch, grpo_loss
from rewardhub.train.processes import start_accelerator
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
    samples = random_batch()
    batch = MicroBatch.of(samples, average, CPU)
    torch.manual_seed(0)
    current = fast_logprobs(model)(samples, TEMPERATURE)
    batch.old_logprobs = current.detach() + 0.4 * torch.randn_like(current)
    batch.reference_logprobs = current.detach() + 0.4 * torch.randn_like(current) if kl else None
    total, diagnostics = grpo_loss(current, batch, TrainSettings(steps=1, average=average, kl=kl, clip_high=0.28))
    ours = total / batch.weights.sum()
    ours.backward()
    assert diagnostics["clip_rate"] > 0

    config = GRPOConfig(
        tmp_path,
        loss_type=loss_type,
        beta=kl,
        epsilon_high=0.28,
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
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 7 * 40)
    model, plain, samples = tiny_lm(architecture), tiny_lm(architecture), random_batch()
    samples += [samples[0], Trajectory(samples[0].prompt, [3]), Trajectory(samples[0].prompt, [*range(40)] * 2)]
    ours = fast_logprobs(model)
    ours.recompute_layers()
    assert (ours.chunks_logits, ours.packs) == (architecture != "bert", architecture in PACKED)
    computed, expected = ours(samples, TEMPERATURE), plain_logprobs(plain, samples)
    torch.testing.assert_close(computed, expected, atol=1e-3, rtol=1e-4)
    for values in (computed, expected):
        values.sin().mean().backward()
    torch.testing.assert_close(gradient(model), gradient(plain), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(plain_logprobs(model, samples), expected)  # its own attention is back


def test_a_long_batch_keeps_no_logits_for_the_backward_pass_and_checkpointing_keeps_few_activations(monkeypatch):
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 50 * 5000)
    ours = fast_logprobs(tiny_lm("llama", vocab_size=5000))

    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            ours([Trajectory([1], [n] * 200) for n in range(4)], 1.0)
        return sum(sizes)

    assert (whole := kept()) < 800 * 5000 / 2
    ours.recompute_layers()
    assert kept() < whole / 4


def learn(model, batch=None, corrects_sampler=False, **settings):
    model = copy.deepcopy(model)
    learner = Learner(
        start_accelerator(), model, TrainSettings(steps=1, max_grad_norm=1e9, **settings), TEMPERATURE, corrects_sampler
    )
    with keeping_gradients():
        return learner.learn(batch or random_batch()), model


def test_an_update_frees_its_gradients():
    model = tiny_lm("llama")
    assert Learner(start_accelerator(), model, TrainSettings(steps=1), 1.0).learn(random_batch())["grad_norm"] > 0
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("average", ["token", "sequence"])
@pytest.mark.parametrize("taught", [(), (1, 4)])
def test_rows_without_advantages_are_not_computed_and_do_not_change_the_gradient(average, taught, monkeypatch):
    model = tiny_lm("llama")
    batch = [each.with_advantages(each.advantages * (row in taught)) for row, each in enumerate(random_batch())]
    computed = passes_of_later_calls(monkeypatch)
    _, trained = learn(model, batch, average=average)
    assert [each for some in computed for each in some if each in batch] == [batch[row] for row in taught]
    whole = MicroBatch.of(batch, average, CPU)
    (-(plain_logprobs(model, batch) * whole.advantages * whole.weights).sum() / whole.weights.sum()).backward()
    torch.testing.assert_close(gradient(trained), gradient(model), atol=1e-5, rtol=1e-3)
    computed.clear()
    learn(model, batch, kl=0.1)
    assert computed == [batch, batch]  # by the reference and by the policy


def passes_of_later_calls(monkeypatch):
    passes, forward = [], Logprobs.forward
    monkeypatch.setattr(Logprobs, "forward", lambda self, some, t: passes.append(some) or forward(self, some, t))
    return passes


@pytest.mark.parametrize(
    ("architecture", "settings", "sizes"),
    [
        ("llama", {"pack_tokens": 26}, [3, 2, 1]),  # the prompt once, 3 * 5, and 1 for the copies of its keys
        ("llama", {"pack_tokens": 26, "micro_batch_size": 2}, [2, 2, 1, 1]),
        ("llama", {"micro_batch_size": 4}, [4, 2]),
        ("llama", {}, [6]),
        ("bloom", {"pack_tokens": 30}, [2, 2, 1, 1]),  # with padding, each row has the prompt
    ],
)
def test_passes_are_filled_to_their_budget(architecture, settings, sizes, monkeypatch):
    batch = [Trajectory([1] * 10, [n] * length, advantages=np.ones(length)) for n, length in enumerate([5] * 5 + [40])]
    passes = passes_of_later_calls(monkeypatch)
    learn(tiny_lm(architecture), batch, **settings)
    assert list(map(len, passes)) == sizes


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_tokens_that_the_policy_did_not_write_are_context_and_no_more(average):
    turns = Turn("assistant", 0, 2), Turn("tool", 2, 5), Turn("assistant", 5, 6)
    with_tool = Trajectory([1], [2, 3, 4, 5, 6, 7], turns=turns, advantages=np.array([1, 1, 99, 99, 99, -2.0]))
    batch, model = [with_tool, Trajectory([1], [8], advantages=np.array([3.0]))], tiny_lm("llama")
    _, trained = learn(model, batch, average=average)
    weighted = [1 / 4, 1 / 4, 0, 0, 0, -2 / 4, 3 / 4] if average == "token" else [1 / 6, 1 / 6, 0, 0, 0, -2 / 6, 3 / 2]
    (-(plain_logprobs(model, batch) * torch.tensor(weighted)).sum()).backward()
    torch.testing.assert_close(gradient(trained), gradient(model), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_the_learning_rate_warms_up_and_then_follows_its_schedule(schedule, rates):
    settings = TrainSettings(steps=6, warmup_steps=2, schedule=schedule)
    assert [settings.rate_at(step) for step in range(1, 7)] == approx([0.5, 1, *rates], abs=1e-4)


def test_a_separate_sampler_is_corrected_for_by_a_capped_weight():
    model, sample = tiny_lm("llama"), Trajectory([1, 2], [3, 4, 5])
    own = plain_logprobs(model, [sample])
    sampled = replace(sample, logprobs=(own - torch.tensor([0.5, 1.5, 10.0]).log()).tolist())
    measures, trained = learn(model, [sampled.with_advantages(np.ones(3))], corrects_sampler=True, importance_cap=2)
    (-(own * torch.tensor([0.5, 1.5, 2.0])).mean()).backward()
    torch.testing.assert_close(gradient(trained), gradient(model), atol=1e-5, rtol=1e-3)
    assert (measures["importance_cap_rate"], measures["sampler_gap"]) == approx((1 / 3, 1.1337), abs=1e-3)


@pytest.mark.parametrize(
    "architecture", ["llama", "gpt2", "qwen3_moe", "qwen3_5_text", "gemma3_text", "olmo3", "gpt_oss"]
)
def test_lora_changes_only_linear_layers_by_a_low_rank_and_merges_exactly(architecture):
    model, samples = tiny_lm(architecture), random_batch()
    _, trained = learn(model, lora_rank=2, learning_rate=0.05, gradient_checkpointing=True)
    before, after = copy.deepcopy(model.state_dict()), merged(trained, trained.state_dict())
    changes = {name: after[name] - before[name] for name in before if not after[name].equal(before[name])}
    assert changes and all("attn" in name or "mlp" in name for name in changes)
    assert max(int(torch.linalg.matrix_rank(change, rtol=1e-3)) for change in changes.values()) == 2
    model.load_state_dict(after)
    torch.testing.assert_close(plain_logprobs(model, samples), plain_logprobs(trained, samples), atol=1e-3, rtol=1e-4)


def test_under_lora_the_base_model_is_the_reference_and_the_adapter_loads_in_peft(tmp_path):
    start, model, batch = tiny_lm("llama"), tiny_lm("llama"), random_batch()
    settings = TrainSettings(steps=2, lora_rank=2, kl=0.1, learning_rate=0.02)
    learner = Learner(start_accelerator(), model, settings, TEMPERATURE)
    assert learner.learn(batch)["kl"] == approx(0, abs=1e-6)
    log_q = plain_logprobs(start, batch) - (now := plain_logprobs(model, batch))
    learner.save_adapter(tmp_path)
    assert learner.learn(batch)["kl"] == approx((log_q.exp() - log_q - 1).mean().item(), rel=1e-3)
    torch.testing.assert_close(plain_logprobs(PeftModel.from_pretrained(start, tmp_path), batch), now)


def test_bfloat16_passes_keep_an_update_that_they_could_not_hold(tmp_path):
    start, model = tiny_lm("llama"), tiny_lm("llama")
    learner = Learner(start_accelerator(), model, TrainSettings(steps=1, dtype="bfloat16", pack_tokens=10), 1.0)
    learner.learn(random_batch())
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32  # or far positions would be wrong
    learner.save(tmp_path, "float32")
    change = (flat(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()) - flat(start.state_dict())).abs()
    assert (change > 0).float().mean() > 0.9
    assert change.max() < 1.2e-6


def test_a_bfloat16_run_saves_frozen_weights_as_they_were(tmp_path):
    learner = Learner(start_accelerator(), tiny_lm("llama"), TrainSettings(steps=1, dtype="bfloat16", lora_rank=2), 1.0)
    learner.save(tmp_path, "float32")
    assert flat(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()).equal(flat(tiny_lm("llama").state_dict()))


def test_a_saved_state_holds_the_master_weights(tmp_path):
    settings = TrainSettings(steps=2, dtype="bfloat16")
    first, second = (Learner(start_accelerator(), tiny_lm("llama"), settings, 1.0) for _ in range(2))
    first.learn(random_batch())
    first.optimizer.save(tmp_path)
    second.optimizer.load(tmp_path)
    for learner in (first, second):
        learner.learn(random_batch(seed=1))
    assert torch.equal(*(flat(each.optimizer.state_dict(each.optimizer.model, "float32")) for each in (first, second)))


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
