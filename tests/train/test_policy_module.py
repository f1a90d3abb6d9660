import math

import pytest
import torch
from olmo_core.optim import AdamWConfig
from transformers import AutoModelForCausalLM

from olmo_rl import ModelConfig, PolicyLossConfig, PolicyTrainModuleConfig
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


def train_with_transformers(mini_batches, epochs, kl_weight, temperature):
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
            ratio, rho = (new - old).exp(), (old - torch.tensor(completion.logprobs)).exp().clamp(max=2)
            policy = rho * torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.272))
            terms.append(policy + kl_weight * (torch.expm1(old - new) + new - old))
        torch.cat(terms).mean().backward()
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
