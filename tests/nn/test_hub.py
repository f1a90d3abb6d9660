import json
import shutil

import pytest
import torch
from olmo_core.nn.transformer import TransformerConfig

from olmo_rl.errors import RunError, UsageError
from olmo_rl.nn import export, presets
from olmo_rl.nn.export import save_hf_folder
from olmo_rl.nn.hub import hub_name, load_hf_config, load_tokenizer, model_folder, stop_tokens
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.nn.tiny import VOCAB_SIZE
from olmo_rl.nn.weights import FolderWeights
from tests.learner.helpers import assert_same, hf_model, make_learner


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(model_folder("tiny-llama"), tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_tiny_tokenizer_takes_any_text_as_its_bytes():
    text = "naïve 数学\n\t🙂"
    tokenizer = load_tokenizer("tiny")
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_stop_tokens_include_the_generation_configs(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 258]}')
    assert stop_tokens(str(folder)) == (258, 5)


def test_presets_work_in_any_letter_case(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert all(hasattr(TransformerConfig, name) for name in (*presets.PUBLISHED, *presets.RANDOM))
    assert {hub_name(name) for name in ("qwen3_4B", "qwen3_4b", "QWEN3_4B")} == {"Qwen/Qwen3-4B-Base"}
    for name in ("OLMO2_1m", "olmo3_1m"):
        preset = getattr(TransformerConfig, presets.preset_name(name))(VOCAB_SIZE)
        assert sum(parameter.numel() for parameter in make_learner(name).model.parameters()) == preset.num_params


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM.*not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"num_hidden_layers": 3}, "model.layers.2.*no such tensor"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"intermediate_size": 96}, r"should be \(96, 64\)"),
        ({"hidden_size": "wide"}, "config.json"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UsageError, match=message):
        make_learner(str(folder))


def test_bad_names_and_damaged_folders_are_refused(folder, tmp_path):
    for name, message in [("qwen3_4", "Did you mean 'qwen3_4B'"), (str(tmp_path), "config.json"), ("./x", "config")]:
        with pytest.raises(UsageError, match=message):
            model_folder(name)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="Cannot read"):
        FolderWeights(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="safetensors"):
        model_folder(str(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UsageError, match="no tokenizer"):
        load_tokenizer(str(folder))


def test_a_model_is_written_in_bounded_shards_that_transformers_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    source = FolderWeights(model_folder("tiny"))
    save_hf_folder(source, load_hf_config("tiny"), "tiny", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_same(dict(hf_model(tmp_path).named_parameters()), dict(source.tensors()))
    assert_same(dict(FolderWeights(tmp_path).tensors()), dict(source.tensors()))


def test_an_export_that_is_cut_short_leaves_what_was_there(folder, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    source, before = FolderWeights(model_folder("tiny")), sorted(tmp_path.rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr(export, "save_chat_files", full_disk)
        for out in (folder, tmp_path / "new"):
            with pytest.raises(RunError, match="No space left"):
                save_hf_folder(source, load_hf_config("tiny"), "tiny", out)
    assert sorted(tmp_path.rglob("*")) == before and load_hf_config(str(folder)).model_type == "llama"
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    save_hf_folder(source, load_hf_config("tiny"), "tiny", folder)
    assert_same(dict(hf_model(folder).named_parameters()), dict(source.tensors()))


@pytest.mark.parametrize(("features", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)])
def test_precision_follows_the_hardware(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert compute_dtype("auto") == dtype
