"""Data, and transformers as the independent reference."""

import random

import torch
from transformers import AutoModelForCausalLM

from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.weights import whole
from olmo_rl.nn.architecture import hf_parts
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.hub import model_folder
from olmo_rl.types import Datum


def make_learner(name="tiny", lora=None, **settings):
    return LearnerConfig(**{"precision": "float32", **settings}).build(ModelConfig(name, lora))


def make_data(groups=3, samples=3, seed=0, longest=30):
    """Groups that share a prompt, prompts that share an opening, and replies that often begin alike."""
    rng = random.Random(seed)
    data = []
    for group in range(groups):
        prompt = [1, 2, 3] + [rng.randrange(256) for _ in range(rng.randint(1, longest))]
        for sample in range(samples):
            reply = [rng.randrange(2)] + [rng.randrange(256) for _ in range(rng.randint(0, longest))]
            tokens = prompt + reply
            inputs = {"target_tokens": tokens[1:], "weights": [rng.uniform(-1, 1) / 20 for _ in tokens[1:]]}
            data.append(Datum(tokens[:-1], inputs, len(prompt) - 1, f"{group}.{sample}"))
    return data


def hf_model(name, **options):
    return AutoModelForCausalLM.from_pretrained(model_folder(str(name)), dtype=torch.float32, **options)


def hf_logprobs(model, data, temperature=1.0):
    """One unpadded sequence at a time."""
    found = []
    for datum in data:
        logits = model(torch.tensor([list(datum.model_input)])).logits[0] / temperature
        picked = logits.log_softmax(-1).gather(1, torch.tensor(datum.loss_fn_inputs["target_tokens"])[:, None])[:, 0]
        found.append(picked * (torch.arange(len(picked)) >= datum.first_target))
    return found


def hf_gradients(name, data, temperature=1.0):
    """Of the `cross_entropy` loss."""
    model = hf_model(name)
    for datum, logprobs in zip(data, hf_logprobs(model, data, temperature), strict=True):
        (-logprobs * torch.tensor(datum.loss_fn_inputs["weights"])).sum().backward()
    return as_stored({key: parameter.grad for key, parameter in model.named_parameters()})


def as_stored(tensors):
    """transformers stacks a layer's experts, and joins their gates to their up projections. Files do neither."""
    stored = {}
    for key, tensor in tensors.items():
        layer, _, projection = key.rpartition(".")
        if not layer.endswith(".experts"):
            stored[key] = tensor
            continue
        names = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else ["down_proj"]
        for number, expert in enumerate(tensor):
            for name, part in zip(names, expert.chunk(len(names)), strict=True):
                stored[f"{layer}.{number}.{name}.weight"] = part
    return stored


def step_gradients(learner):
    """Takes a step; returns the whole gradients that the optimizer was given, by Hugging Face name, and the result."""
    seen = {}

    def look(*_):
        for name, parameter in learner.policy.parameters.items():
            if parameter.grad is not None:
                parts = hf_parts(name, learner.policy.hf_config)
                seen.update(zip(parts, whole(parameter.grad).cpu().clone().chunk(len(parts)), strict=True))

    handle = learner.optim.register_step_pre_hook(look)
    result = learner.optim_step()
    handle.remove()
    return seen, result


def snapshot(learner):
    return {name: tensor.cpu().clone() for name, tensor in learner.weights().tensors()}


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def assert_same(found, expected):
    assert_close(found, expected, 0)


def assert_near_gradients(found, expected):
    """As near as bfloat16 allows."""
    for name, gradient in expected.items():
        assert found[name].dtype == torch.float32
        assert 0 < (found[name] - gradient).norm() < 0.05 * gradient.norm(), name


def train(learner, steps=2, first=0):
    for step in range(first, first + steps):
        learner.forward_backward(make_data(2, 2, seed=step), "cross_entropy")
        learner.optim_step(lr=3e-3)
    return learner
