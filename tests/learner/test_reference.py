import pytest
import torch

from olmo_rl.errors import UsageError
from olmo_rl.learner.reference import ReferenceConfig
from olmo_rl.nn.config import LoraConfig
from tests.learner.helpers import assert_close, hf_logprobs, hf_model, make_data, make_learner, snapshot, train
from tests.ranks import run_ranks

DATA = make_data(3, 2)[:-1]
BATCHING = {"fixed": {"pack_sequences": 2}, "dynamic": {"pack_tokens": 70}}


def run_grid():
    """For each kind and batching: the reference's log-probs, and the policy's weights after each step."""
    found = {}
    for kind in ("adapters off", "frozen", "moving average"):
        learner = make_learner("tiny-llama", LoraConfig(4) if kind == "adapters off" else None)
        configs = {
            batching: ReferenceConfig(2 if kind == "moving average" else None, 0.25, **settings)
            for batching, settings in BATCHING.items()
        }
        references = {batching: config.build(learner) for batching, config in configs.items()}
        history = []
        for step in (1, 2, 3):
            history.append(snapshot(train(learner, 1, step)))
            for reference in references.values():
                reference.forward(DATA[:1])
                reference.after_step(step)
        before = learner.forward(DATA)
        for batching, reference in references.items():
            assert bool(reference.state_dict()) == (kind != "adapters off")
            for name, tensor in reference.state_dict().items():
                assert getattr(tensor, "placements", None) == getattr(
                    learner.policy.parameters[name], "placements", None
                )
            restored = configs[batching].build(learner)
            restored.load_state_dict(reference.state_dict())
            found[kind, batching] = reference.forward(DATA, temperature=0.7), history
            assert_close(restored.forward(DATA, temperature=0.7), found[kind, batching][0], 0)
        assert_close(learner.forward(DATA), before, 0)
    return found


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_kind_and_batching_matches_transformers(ranks):
    for found in [run_grid()] if ranks == 1 else run_ranks(run_grid, ranks):
        assert len(found) == 6
        for (kind, _), (logprobs, history) in found.items():
            model = hf_model("tiny-llama")
            with torch.no_grad():
                if kind == "moving average":
                    for name, parameter in model.named_parameters():
                        parameter.copy_(0.75 * parameter + 0.25 * history[1][name])
                assert_close(logprobs, hf_logprobs(model, DATA, 0.7))


def test_it_has_a_token_budget_of_its_own_and_under_lora_no_model():
    learner, lengths = make_learner(lora=LoraConfig(4), pack_tokens=1), []
    learner.model.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    ReferenceConfig(pack_tokens=100).build(learner).forward(DATA)
    assert 1 < len(lengths) < len(DATA) and max(lengths) <= 100
    with pytest.raises(UsageError, match="update_every"):
        ReferenceConfig(update_every=1).build(learner)
