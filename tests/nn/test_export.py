"""An export is the trained model, under transformers 5 and under a real transformers 4."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.learner.export import export_checkpoint
from olmo_rl.nn.hub import load_tokenizer, model_folder
from olmo_rl.run.named_model import NamedModel
from olmo_rl.store.cache import cached_folder
from tests.learner.helpers import assert_close, hf_model, make_learner, train

TEXT = "Add 12 and 30.\nAnswer: 42"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OLD_ROPE = {
    "tiny-qwen3": {"rope_theta": 1e6, "rope_scaling": YARN},
    "tiny-llama": {"rope_theta": 5e5, "rope_scaling": LLAMA3},
    "tiny-qwen2": {"rope_theta": 1e6},
    "tiny-olmo2": {"rope_theta": 5e5},
    "tiny-olmo3": {"rope_theta": 1e4, "rope_scaling": YARN},
    "tiny-mistral": {"rope_theta": 1e6},
    "tiny-gemma3": {"rope_theta": 1e5, "rope_local_base_freq": 300.0},
}


def edit(file, without=(), **changes):
    fields = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in fields.items() if key not in without}))


def old_folder(name, place):
    """A tiny model as transformers 4 saves one. The Llama names a class that misreads its tokenizer in version 5."""
    folder = shutil.copytree(model_folder(name), place / name)
    edit(folder / "config.json", ["rope_parameters", "dtype"], torch_dtype="bfloat16", **OLD_ROPE[name])
    kind = "LlamaTokenizerFast" if name == "tiny-llama" else "PreTrainedTokenizerFast"
    edit(folder / "tokenizer_config.json", tokenizer_class=kind)
    return folder


def test_the_tokenizer_is_that_of_tokenizer_json_and_stays_so_in_the_export(tmp_path):
    folder = old_folder("tiny-llama", tmp_path)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert AutoTokenizer.from_pretrained(folder).encode(TEXT) != ids
    make_learner(str(folder)).export(tmp_path / "out")
    for tokenizer in (load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(tmp_path / "out")):
        assert (tokenizer.encode(TEXT), tokenizer.decode(ids), tokenizer.eos_token) == (ids, TEXT, "<|im_end|>")


def test_an_export_keeps_the_starting_configs_keys(tmp_path):
    folder = old_folder("tiny-qwen3", tmp_path)
    make_learner(str(folder)).export(tmp_path / "out")
    before, after = (json.loads((place / "config.json").read_text()) for place in (folder, tmp_path / "out"))
    assert after == before | {"torch_dtype": "float32"}


@pytest.mark.parametrize(
    "template", ["chatml_boxed", "\n {{ mood }} {{ messages[0].content }}: {{ messages[-1].content }}"]
)
def test_an_export_is_prompted_and_stopped_as_the_run_was(tmp_path, template):
    folder = shutil.copytree(model_folder("tiny"), tmp_path / "base")
    edit(folder / "tokenizer_config.json", eos_token="<|pad|>", bos_token="<|unused|>")
    edit(folder / "config.json", eos_token_id=256)
    config = PromptDatasetConfig(
        ["olmo_rl.recipes.tasks:digit_requests"],
        chat_template=template,
        system_prompt='It\'s {{ "brief" %}\n\\é',
        template_variables={} if template == "chatml_boxed" else {"mood": [False, None, "a"]},
        add_bos=True,
        verifier="exact",
    )
    dataset = config.build(load_tokenizer(str(folder)))
    learner = make_learner(str(folder))
    learner.save_state(tmp_path / "state")
    export_checkpoint(learner.model_config, tmp_path / "state", tmp_path / "out", prompting=dataset.prompting)

    tokenizer, prompt = AutoTokenizer.from_pretrained(tmp_path / "out"), dataset[0]
    for messages in (prompt.messages, prompt.messages[1:]):
        ids = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True)["input_ids"]
        assert tuple(ids) == prompt.tokens and ids.count(259) == 1
    stops = GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert stops == ([256, 258] if template == "chatml_boxed" else [256])
    evaluated = PromptDatasetConfig(config.sources, verifier="exact", **NamedModel(str(tmp_path / "out")).prompting)
    assert evaluated.build(tokenizer)[0] == prompt


READ_WITH_VERSION_4 = """
import json, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
assert transformers.__version__.startswith("4.57")
found = {}
for folder in sys.argv[3:]:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": sys.argv[2]}], add_generation_prompt=True)
    found[folder] = ids, model(torch.tensor([ids])).logits.log_softmax(-1).detach()
torch.save(found, sys.argv[1])
"""


def install_version_4(folder):
    """Beside this environment's torch, with the two packages that it needs older."""
    packages = ["transformers==4.57.6", "huggingface_hub==0.36.2", "tokenizers==0.22.2"]
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps"]
    subprocess.run([*command, "--target", folder, *packages], check=True)


@pytest.mark.full
def test_transformers_4_and_5_read_every_familys_export_as_it_was_trained(tmp_path):
    learners = {}
    for name in OLD_ROPE:
        new_folder = shutil.copytree(model_folder(name), tmp_path / f"new-{name}")
        if name == "tiny-gemma3":
            rope = {"rope_type": "default", "rope_theta": 300.0}
            edit(new_folder / "config.json", rope_parameters={"full_attention": rope, "sliding_attention": rope})
        elif "olmo" not in name:  # Version 4 refuses YaRN for OLMo 2.
            edit(new_folder / "config.json", rope_parameters=YARN | {"rope_theta": 300.0})
        for start in (old_folder(name, tmp_path), new_folder):
            learners[f"{start}-out"] = train(make_learner(str(start)))
            learners[f"{start}-out"].export(f"{start}-out")
    version_4 = cached_folder("transformers-4.57.6", install_version_4)
    subprocess.run(
        [sys.executable, "-c", READ_WITH_VERSION_4, tmp_path / "found.pt", TEXT, *learners],
        env=os.environ | {"PYTHONPATH": str(version_4)},
        check=True,
    )
    expected_ids = [257, *b"user\n", *TEXT.encode(), 258, 257, *b"assistant\n"]
    for out, (ids, logprobs) in torch.load(tmp_path / "found.pt").items():
        assert ids == expected_ids, out
        trained = learners[out].model(torch.tensor([ids])).log_softmax(-1).cpu()
        assert_close(logprobs, trained, 2e-5)
        assert_close(hf_model(out)(torch.tensor([ids])).logits.log_softmax(-1), trained, 2e-5)
