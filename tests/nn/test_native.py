"""OLMo-core's own checkpoints and configs as the model. OLMo-core's forward pass is the reference."""

import json

import pytest
import torch
from olmo_core.distributed.checkpoint import save_state_dict
from olmo_core.nn.attention import GateConfig, SlidingWindowAttentionConfig
from olmo_core.nn.rope import (
    ABFRoPEScalingConfig,
    PIRoPEScalingConfig,
    StepwiseRoPEScalingConfig,
    YaRNRoPEScalingConfig,
)
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.hub import load_hf_config, load_tokenizer, model_folder, stop_tokens
from olmo_rl.run.codec import decode, encode
from olmo_rl.run.export import export_run
from olmo_rl.types import Datum
from tests.learner.helpers import assert_close, hf_model, make_learner

TOKENS = torch.randint(256, (1, 40), generator=torch.Generator().manual_seed(0))
OLMO = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
WINDOW = {"sliding_window": SlidingWindowAttentionConfig([8, -1], False, False)}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "native-cache"))


def small(**options):
    sizes = {"d_model": 64, "vocab_size": 384, "n_layers": 2, "n_heads": 2, "hidden_size_multiple_of": 32}
    return TransformerConfig.llama_like(**sizes, **options)


def changed(config, path, value):
    owner = config
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, name, value)
    return config


def stock_checkpoint(config, folder, **experiment):
    """Returns the model that it holds, whose norms are not all ones."""
    model = config.build()
    model.init_weights(device=torch.device("cpu"))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(len(parameter)))
    save_state_dict(folder / "model_and_optim", {"model": model.state_dict()})
    (folder / "config.json").write_text(json.dumps({"model": config.as_config_dict(), **experiment}))
    return model


LAYOUTS = {
    "olmo2": small(**OLMO, rope_theta=10_000, layer_norm_eps=1e-2),
    "olmo3": small(**OLMO, **WINDOW, rope_theta=10_000).with_rope_scaling(YaRNRoPEScalingConfig(old_context_len=64)),
    "llama": small(n_kv_heads=1, rope_scaling=StepwiseRoPEScalingConfig(old_context_len=16)),
    "biased llama": changed(small(rope_scaling=PIRoPEScalingConfig()), "block.sequence_mixer.bias", True),
    "mistral": small(**WINDOW, rope_scaling=ABFRoPEScalingConfig()),
    "qwen3": changed(small(qk_norm=True, use_head_qk_norm=True, head_dim=16), "tie_word_embeddings", True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_gives_olmo_cores_logits_in_a_pack_and_in_its_export(tmp_path, layout):
    expected = stock_checkpoint(LAYOUTS[layout], tmp_path / "step5")(TOKENS)[0].log_softmax(-1)
    learner = make_learner(str(tmp_path / "step5"))
    [found] = learner.forward([Datum(TOKENS[0].tolist(), {"target_tokens": TOKENS[0].tolist()})])
    assert_close(found, expected.gather(1, TOKENS.T)[:, 0], 2e-5)
    export_run(tmp_path / "step5", tmp_path / "out")
    assert_close(hf_model(tmp_path / "out")(TOKENS).logits[0].log_softmax(-1), expected, 2e-5)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("embed_scale", 8.0, "embed_scale=8.0"),
        ("embedding_norm", small().block.layer_norm, "embedding_norm="),
        ("freeze_params", ["embeddings.*"], "freeze_params"),
        ("block.sequence_mixer.attention_sinks", True, "attention.attention_sinks=True"),
        ("block.sequence_mixer.clip_qkv", 8.0, "clip_qkv"),
        ("block.sequence_mixer.gate", GateConfig(), "attention.gate"),
        ("block.sequence_mixer.rope.partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("block.sequence_mixer.rope.no_global_rope", True, "no RoPE"),
        ("block.sequence_mixer.rope.scaling", PIRoPEScalingConfig(attention_rescale_factor=2.0), "RoPE settings"),
        ("block.sequence_mixer.qk_norm", None, "'reordered_norm' with no norm"),
        ("block.attention_residual_alpha", 0.5, "attention_residual_alpha"),
        ("block.dropout", 0.1, "dropout"),
        ("block.feed_forward.activation", "gelu_tanh", "activation"),
        ("block.feed_forward.bias", True, "biases"),
        ("block.layer_norm.name", "default", "not an RMS norm"),
        ("lm_head.bias", True, "bias in its lm_head"),
    ],
)
def test_a_feature_that_would_be_ignored_is_refused(path, value, message):
    with pytest.raises(UsageError, match=message):
        ModelConfig(changed(small(**OLMO), path, value)).engine_config()


def test_a_transformer_config_starts_from_olmo_cores_own_fresh_weights():
    config = changed(LAYOUTS["olmo3"].copy(), "init_seed", 7)
    stock = config.build(init_device="meta")
    stock.init_weights(device=torch.device("cpu"))
    stored = json.loads(json.dumps(encode(ModelConfig(config), ModelConfig)))
    learner = LearnerConfig(precision="float32").build(decode(stored, ModelConfig))
    assert_close(learner.model(TOKENS).cpu(), stock(TOKENS))


def test_a_checkpoint_finds_its_config_and_its_tokenizer_or_says_what_to_give(tmp_path):
    config, checkpoint = LAYOUTS["olmo2"], tmp_path / "step5"
    tokenizer = {"identifier": str(model_folder("tiny")), "eos_token_id": 259}
    stock_checkpoint(config, checkpoint, dataset={"sequence_length": 512, "tokenizer": tokenizer})
    (checkpoint / ".metadata.json").write_text("{}")
    for name in (tmp_path, checkpoint, checkpoint / "model_and_optim"):
        assert stop_tokens(str(name)) == (258, 259) and load_hf_config(str(name)).max_position_embeddings == 512

    (checkpoint / "config.json").write_text(json.dumps({"model": config.as_config_dict() | {"_CLASS_": "os.system"}}))
    with pytest.raises(UsageError, match="the class os.system"):
        model_folder(str(checkpoint))
    (checkpoint / "config.json").unlink()
    with pytest.raises(UsageError, match="model.transformer"):
        model_folder(str(checkpoint))
    with pytest.raises(UsageError, match="model.tokenizer"):
        load_tokenizer(ModelConfig(checkpoint, transformer=config).source)
    assert load_tokenizer(ModelConfig(checkpoint, transformer=config, tokenizer="tiny").source).encode("a") == [97]
    with pytest.raises(UsageError, match="is none"):
        ModelConfig("tiny", tokenizer="tiny").engine_config()

    next((checkpoint / "model_and_optim").glob("*.distcp")).write_bytes(b"cut")
    with pytest.raises(UsageError, match="damaged"):
        make_learner(ModelConfig(checkpoint, transformer=config).source)
