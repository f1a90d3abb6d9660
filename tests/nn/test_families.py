import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Olmo3Config

from olmo_rl.errors import UsageError
from olmo_rl.learner.sampler import Sampler
from olmo_rl.nn.families import FAMILIES, architecture_of, read_hf_config
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.tiny import TINY_MODELS
from olmo_rl.nn.weights import FolderWeights
from tests.learner.helpers import as_stored, assert_close, hf_logprobs, hf_model, make_data, make_learner

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}


def test_every_family_has_a_tiny_model_with_the_tensors_that_it_lists():
    assert {fields["model_type"] for fields in TINY_MODELS.values()} == set(FAMILIES)
    for name in TINY_MODELS:
        shapes = {key: tuple(value.shape) for key, value in as_stored(dict(hf_model(name).named_parameters())).items()}
        assert architecture_of(load_hf_config(name)).shapes() == shapes


@pytest.mark.parametrize(
    ("spelling", "full_layers"),
    [
        ({"rope_theta": 1e4}, {"rope_type": "default"}),
        ({"rope_theta": 1e4, "rope_scaling": YARN}, YARN),
        ({"rope_parameters": YARN | {"rope_theta": 1e4}}, YARN),
    ],
)
@torch.no_grad()
def test_an_olmo_3_config_with_one_rope_base_has_it_in_every_layer(spelling, full_layers, tmp_path):
    folder = shutil.copytree(model_folder("tiny-olmo3"), tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    del fields["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(fields | spelling))
    by_layer = {
        "full_attention": full_layers | {"rope_theta": 1e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    reference = AutoModelForCausalLM.from_pretrained(folder, config=Olmo3Config(**fields, rope_parameters=by_layer))
    assert_close(make_learner(str(folder)).forward(make_data()), hf_logprobs(reference, make_data()))


@pytest.mark.parametrize("name", ["tiny", "tiny-gemma3"])
def test_a_stored_head_under_a_tying_config_loads_only_if_it_is_a_copy(name, tmp_path):
    folder = shutil.copytree(model_folder(name), tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    if name == "tiny-gemma3":
        fields.pop("tie_word_embeddings", None)  # Gemma ties by default.
    (folder / "config.json").write_text(json.dumps(fields))
    tensors = load_file(model_folder(name) / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    assert set(FolderWeights(folder).shapes) == set(tensors)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}, folder / "model.safetensors")
    with pytest.raises(UsageError, match='"tie_word_embeddings": false'):
        make_learner(str(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
            "Qwen3NextForCausalLM.*a hybrid model",
        ),
        ({"model_type": "olmo_hybrid"}, "olmo_hybrid.*a hybrid model.*share prefixes"),
        ({"model_type": "new", "text_config": {"layer_types": ["linear_attention"]}}, "a hybrid model"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "layers with no experts"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
        ({"model_type": "mamba2"}, "mamba2.*a recurrent model"),
        ({"model_type": "gemma3", "vision_config": {}}, "save its language model"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_no_family_covers_is_refused_by_name_with_the_reason(fields, message):
    with pytest.raises(UsageError, match=message):
        read_hf_config(fields, "some/model")


@pytest.mark.parametrize("name", TINY_MODELS)
@torch.no_grad()
def test_the_embedded_engine_matches_transformers(name):
    prompt = list(range(3, 40))  # Longer than the tiny models' windows.
    [completions] = Sampler(make_learner(name)).sample([prompt], max_tokens=6, samples=2, stop_tokens=[])
    for completion in completions:
        logits = hf_model(name)(torch.tensor([prompt + list(completion.tokens)])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(6), list(completion.tokens)]
        assert_close(torch.tensor(completion.logprobs), expected)
