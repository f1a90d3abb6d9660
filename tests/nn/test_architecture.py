import pytest
import torch
from olmo_core.nn.transformer import Transformer

from olmo_rl.nn.export import save_hf_folder
from olmo_rl.nn.hub import load_hf_config
from olmo_rl.nn.tiny import TINY_MODELS, random_model_folder
from tests.learner.helpers import assert_close, hf_logprobs, hf_model, make_data, make_learner

YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 4096}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR, LOCAL = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}, {"rope_type": "default", "rope_theta": 1e4}
VARIANTS = [
    *((name, {}) for name in TINY_MODELS),
    ("tiny-llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("tiny-mistral", {"sliding_window": None}),
    ("tiny-gemma3", {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": LOCAL}}),
    ("tiny-llama", {"attention_bias": True, "mlp_bias": True}),
    ("tiny-qwen3", {"tie_word_embeddings": False, "rope_parameters": YARN | {"attention_factor": 1.5}}),
    (
        "tiny-qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    (
        "tiny-olmo3",
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 5e5}}},
    ),
]


@pytest.mark.parametrize(("base", "changes"), VARIANTS)
@torch.no_grad()
def test_logits_match_transformers_and_survive_an_export(base, changes, tmp_path, monkeypatch):
    hf_config = load_hf_config(base)
    hf_config.update(changes)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = str(random_model_folder("variant", lambda: hf_config))
    learner, reference, data = make_learner(folder), hf_model(folder), make_data(longest=50)
    tokens = torch.tensor([data[0].model_input])

    assert isinstance(learner.model, Transformer)
    assert (learner.model.lm_head.w_out.weight is learner.model.embeddings.weight) == hf_config.tie_word_embeddings
    assert_close(learner.model(tokens).cpu(), reference(tokens).logits)
    assert_close(learner.forward(data), hf_logprobs(reference, data))

    save_hf_folder(learner.weights(), learner.model_config.engine_config(), folder, tmp_path / "out")
    assert torch.equal(hf_model(tmp_path / "out")(tokens).logits, reference(tokens).logits)


@pytest.mark.full
@torch.no_grad()
def test_a_real_model_matches_transformers():
    name, tokens = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.arange(1000, 1064)[None]
    assert_close(make_learner(name).model(tokens).cpu(), hf_model(name)(tokens).logits)
