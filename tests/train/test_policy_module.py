import math

import pytest
import torch
from olmo_core.optim import AdamWConfig
from transformers import AutoModelForCausalLM

from olmo_rl import ModelConfig, PolicyLossConfig, PolicyTrainModuleConfig
from olmo_rl.learner.teacher import TeacherConfig
from olmo_rl.nn.hub import model_folder
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.train.batch_metrics import batch_metrics
from tests.groups import episode, group

GROUPS = [
    group(episode([7, 8, 2], 1.0, logprobs=[-5.0, -6.0, -7.0]), episode([9], 0.0, logprobs=[-5.5]), id=0),
    group(episode([4, 4], 0.0, logprobs=[-5.2, -4.0]), episode([3, 1, 3], 2.0, logprobs=[-6.0] * 3), id=1, prompt=[8]),
    group(episode([1, 1], 1.0), episode([2], 1.0), id=2),
]


def build(**settings):
    optim = AdamWConfig(lr=1e-2, weight_decay=0.0, eps=1e-3)
    return PolicyTrainModuleConfig(optim=optim, precision="float32", **settings).build(ModelConfig("tiny"))


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.learner.weights().tensors()}


def test_a_batch_that_is_all_masked_changes_nothing_and_logs_finite_metrics():
    groups = (group(*(episode([1] * n, float(n), "length", masked="truncated") for n in (2, 6))),)
    module = build()
    before = snapshot(module)
    module.train_batch({"groups": groups})
    module.optim_step()
    metrics = module.metrics | batch_metrics(StepRollouts(1, groups, (), (), 1, (), 1.0, 0))
    assert all(map(math.isfinite, metrics.values()))
    assert metrics["loss/policy_avg"] == metrics["optim/grad_norm"] == 0
    assert (metrics["val/sequence_lengths_min"], metrics["val/sequence_lengths_max"]) == (2, 6)
    assert all(torch.equal(before[name], tensor) for name, tensor in snapshot(module).items())


def dapo(new, old, sampler, advantage):
    ratio, rho = (new - old).exp(), (old - sampler).exp().clamp(max=2)
    return rho * torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.272))


def gspo(new, old, sampler, advantage):
    """As its paper first states it: the gradient passes through the sequence's ratio."""
    ratio = (new - old).mean().exp()
    return torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - 3e-4, 1 + 4e-4)).expand(len(new))


def sapo(new, old, sampler, advantage):
    tau = 1.0 if advantage > 0 else 1.05
    return -advantage * 4 / tau * torch.sigmoid(tau * ((new - old).exp() - 1))


def dppo(new, old, sampler, advantage):
    moved = (new.exp() - sampler.exp()) * math.copysign(1, advantage)
    return -advantage * (new - sampler).exp() * (moved <= 0.002)


def train_with_transformers(mini_batches, epochs, kl_weight, temperature, policy_loss=dapo, average="token"):
    """The same step with no packing, sharing or skipping, one sequence at a time."""
    model = AutoModelForCausalLM.from_pretrained(model_folder("tiny"), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.0, eps=1e-3)
    samples = [
        (g.prompt.tokens, e.completion, e.reward - sum(other.reward for other in g.episodes) / 2)
        for g in GROUPS
        for e in g.episodes
    ]

    def logprobs(prompt, completion):
        logits = model(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        return (logits / temperature).log_softmax(-1)[range(len(logits)), list(completion.tokens)]

    olds = [logprobs(prompt, completion).detach() for prompt, completion, _ in samples]
    size = len(samples) // mini_batches
    for start in list(range(0, len(samples), size)) * epochs:
        terms = []
        for (prompt, completion, advantage), old in list(zip(samples, olds, strict=True))[start : start + size]:
            new = logprobs(prompt, completion)
            policy = policy_loss(new, old, torch.tensor(completion.logprobs), advantage)
            terms.append(policy + kl_weight * (torch.expm1(old - new) + new - old))
        if average == "sequence":
            terms = [term.mean()[None] for term in terms]
        (torch.cat(terms).sum() / (size * 16) if average == "constant" else torch.cat(terms).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("mini_batches, epochs, kl_weight", [(1, 1, 0.0), (2, 2, 0.0), (2, 2, 0.5)])
def test_a_step_with_no_trainer_equals_transformers(mini_batches, epochs, kl_weight):
    module = build(mini_batches=mini_batches, epochs=epochs, loss=PolicyLossConfig(kl_weight=kl_weight))
    batch = {"groups": GROUPS, "temperature": 0.7}
    module.train_batch(batch, dry_run=True)
    module.train_batch(batch)
    module.optim_step()
    expected = train_with_transformers(mini_batches, epochs, kl_weight, 0.7)
    for name, tensor in snapshot(module).items():
        torch.testing.assert_close(tensor, expected[name], atol=2e-5, rtol=0)
    assert len(module.take_witness_record().visits) == epochs * (6 if kl_weight else 4)
    assert (module.metrics["policy/clipfrac_avg"] > 0) == (epochs > 1)


NO_RHO = {"rho_floor": 1.0, "rho_cap": 1.0}


@pytest.mark.parametrize(
    "by_hand, loss",
    [
        (gspo, PolicyLossConfig("gspo", average="sequence", **NO_RHO)),
        (sapo, PolicyLossConfig("sapo", average="sequence", **NO_RHO)),
        (dppo, PolicyLossConfig("dppo", settings={"delta": 0.002})),
        (dapo, PolicyLossConfig(average="constant")),
    ],
    ids=["gspo", "sapo", "dppo", "dr-grpo"],
)
def test_published_losses_equal_transformers_over_mini_batches_where_they_differ(by_hand, loss):
    module = build(mini_batches=2, epochs=2, loss=loss)
    module.train_batch({"groups": GROUPS, "max_tokens": 16})
    module.optim_step()
    found, expected = snapshot(module), train_with_transformers(2, 2, 0.0, 1.0, by_hand, loss.average)
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=2e-5, rtol=0)
    plain = train_with_transformers(2, 2, 0.0, 1.0)
    assert max((found[name] - plain[name]).abs().max() for name in found) > 1e-3


def test_a_teacher_equal_to_the_student_gives_no_advantage():
    module = build(advantages="none", teacher=TeacherConfig("tiny"))
    before = snapshot(module)
    module.train_batch({"groups": GROUPS, "temperature": 0.7})
    module.optim_step()
    assert module.metrics["batch/trained_tokens"] == 12 and module.metrics["optim/grad_norm"] == 0
    assert all(torch.equal(before[name], tensor) for name, tensor in snapshot(module).items())


def test_a_teacher_rounds_its_logits_as_the_student_does():
    config = PolicyTrainModuleConfig(advantages="none", teacher=TeacherConfig("tiny"), precision="bfloat16")
    module = config.build(ModelConfig("tiny", float32_head=True))
    module.train_batch({"groups": GROUPS})
    module.optim_step()
    assert module.metrics["batch/trained_tokens"] == 12 and module.metrics["optim/grad_norm"] == 0


def test_a_teachers_advantage_adds_to_the_rewards():
    def logprobs(name):
        model = AutoModelForCausalLM.from_pretrained(model_folder(name), dtype=torch.float32)
        return model(torch.tensor([[5, 2, 6, 7, 8]])).logits[0, 2:].log_softmax(-1)[range(3), [7, 8, 2]].detach()

    def noting(logprobs, entropy, inputs):
        seen.append(inputs["advantages"])
        return -logprobs, {}

    seen = []
    module = build(
        advantages=lambda rewards: rewards, loss=PolicyLossConfig(noting), teacher=TeacherConfig("tiny-llama", 0.5)
    )
    module.train_batch({"groups": [group(GROUPS[0].episodes[0])]})
    module.optim_step()
    torch.testing.assert_close(seen, [1 + 0.5 * (logprobs("tiny-llama") - logprobs("tiny"))])
    assert module.metrics["objective/teacher_kl"] == pytest.approx(-6 - logprobs("tiny-llama").mean().item(), abs=1e-5)
