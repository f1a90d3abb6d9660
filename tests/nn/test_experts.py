import pytest
import torch
from olmo_core.train.train_module import TransformerActivationCheckpointingConfig as Checkpointing
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.export import export_checkpoint
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.experts import mix, route
from olmo_rl.nn.families.base import Experts
from olmo_rl.nn.folder import read_fields
from olmo_rl.nn.hub import model_folder
from olmo_rl.nn.weights import FolderWeights
from tests.learner.helpers import (
    assert_close,
    assert_same,
    hf_gradients,
    hf_logprobs,
    hf_model,
    make_data,
    make_learner,
    snapshot,
    step_gradients,
    train,
)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.gpu(or_cpu=True)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("tokens", "count"), [(1, 4), (3, 32), (50, 4)])
def test_no_token_is_dropped_and_no_expert_is_looped_over(tokens, count, dtype, tolerance):
    device, random = "cuda" if torch.cuda.is_available() else "cpu", torch.Generator().manual_seed(tokens)
    shapes = [(tokens, 32), (count, 16, 32), (count, 16, 32), (count, 32, 16)]
    inputs = [(torch.randn(shape, generator=random) / 4).to(device, dtype).requires_grad_() for shape in shapes]
    logits = torch.randn(tokens, count, generator=random).to(device, dtype)
    logits[:, 0] += 5  # One expert gets every token, and others none.
    routing = route(logits, Experts(count, 2, weights_sum_to_one=False))
    with Operators() as seen:
        found = mix(inputs[0], routing, *inputs[1:])
    assert sum("mm" in name for name in seen.names) == 3

    x, gate, up, down = (tensor.float() for tensor in inputs)
    expected = torch.zeros_like(x)
    for token, experts in enumerate(routing.experts.tolist()):
        for expert in experts:
            hidden = torch.nn.functional.silu(gate[expert] @ x[token]) * (up[expert] @ x[token])
            expected[token] += logits[token].float().softmax(0)[expert] * (down[expert] @ hidden)
    assert_close(found.float(), expected, tolerance)
    gradients = [torch.autograd.grad(value.float().square().sum(), inputs) for value in (found, expected)]
    assert_close(*gradients, tolerance)


@pytest.mark.parametrize("name", ["tiny-moe", "tiny-olmoe"])
def test_checkpointed_blocks_give_the_gradient_of_transformers(name):
    learner = make_learner(name, ac_config=Checkpointing())
    learner.forward_backward(make_data(), "cross_entropy")
    assert_close(step_gradients(learner)[0], hf_gradients(name, make_data()))


@pytest.mark.parametrize(("name", "lora"), [("tiny-olmoe", None), ("tiny-moe", LoraConfig(4, mlp=False))])
def test_a_trained_checkpoint_exports_as_the_same_model(name, lora, tmp_path):
    learner = train(make_learner(name, lora))
    learner.save_state(tmp_path / "state")
    export_checkpoint(learner.model_config, tmp_path / "state", tmp_path / "out", merge=True)
    with torch.no_grad():
        assert_close(hf_logprobs(hf_model(tmp_path / "out"), make_data()), learner.forward(make_data()))
    # An export has the published layout, with a tensor for each expert. The tiny models' files have stacks.
    assert "model.layers.1.mlp.experts.7.up_proj.weight" in load_file(tmp_path / "out" / "model.safetensors")
    assert_close(make_learner(str(tmp_path / "out")).forward(make_data()), learner.forward(make_data()))


def test_a_checkpoint_is_a_model_for_a_learner_and_for_an_engine(tmp_path):
    learner, state = train(make_learner("tiny-moe"), steps=1), str(tmp_path / "state")
    learner.save_state(state)
    assert_same(snapshot(make_learner(state)), snapshot(learner))
    assert_same(dict(FolderWeights(model_folder(state)).tensors()), snapshot(learner))


def test_an_export_does_not_ask_engines_for_routes(tmp_path):
    LearnerConfig(precision="float32").build(ModelConfig("tiny-moe", routing_replay=True)).export(tmp_path / "out")
    assert "return_routes" not in read_fields(tmp_path / "out" / "config.json")


def test_adapters_on_experts_are_refused():
    with pytest.raises(UsageError, match="model.lora.mlp=false"):
        make_learner("tiny-moe", LoraConfig(4))
