"""A run's exports and checkpoints know how it was prompted, and which model it started from."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from olmo_rl.cli.main import main
from olmo_rl.errors import UsageError
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.hub import model_folder
from olmo_rl.run.export import export_run
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, read_groups
from tests.learner.helpers import make_learner

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '' if think is false else '?' }}<|unused|>{% endfor %}"


def replace_weights(folder):
    tensors = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")


def test_a_run_exports_from_anywhere_as_it_was_prompted_and_only_onto_its_own_base(tmp_path, monkeypatch, capsys):
    project = tmp_path / "project"
    base = shutil.copytree(model_folder("tiny"), project / "base")
    (base / "config.json").write_text((base / "config.json").read_text().replace("32768", "20"))
    (project / "template.jinja").write_text(TEMPLATE)
    monkeypatch.chdir(project)
    prompting = ["--dataset.chat_template=template.jinja", "--dataset.template_variables.think=false"]
    options = ["--model=base", "--lora-rank=2", "--steps=1", "--save-folder=run", "--dataset.system_prompt=Hi"]
    assert main(["train", "tiny", *options, *prompting]) == 0
    assert "max_tokens=8 exceed the model's context of 20" in capsys.readouterr().err
    (project / "template.jinja").unlink()
    monkeypatch.chdir(tmp_path)

    run = project / "run"
    export_run(run, tmp_path / "adapter")
    prompt = read_groups(RunFolder(run).rollouts(1), StepRollouts).trained[0].prompt
    for folder in (run / "hf" / "step000001", tmp_path / "adapter"):
        rendered = AutoTokenizer.from_pretrained(folder).apply_chat_template(list(prompt.messages[1:]))
        assert (
            rendered["input_ids"] == list(prompt.tokens) == [*b"Hi", 259, *prompt.messages[1]["content"].encode(), 259]
        )
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [258, 259]
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )

    moved = shutil.copytree(base, tmp_path / "moved")
    replace_weights(base)
    for merge in (False, True):
        with pytest.raises(UsageError, match="trained on other weights"):
            export_run(run, tmp_path / "out", merge=merge)
    with pytest.raises(UsageError, match="trained on other weights"):
        make_learner(str(base), LoraConfig(2)).load_state(run / "step1")
    shutil.rmtree(base)
    with pytest.raises(UsageError, match="no longer there.*--base"):
        export_run(run, tmp_path / "out", merge=True)
    assert main(["export", str(run), "out", "--merge", "--base", str(moved)]) == 0
    merged = load_file(tmp_path / "out" / "model.safetensors")
    assert all(
        tensor.equal(merged[name])
        for name, tensor in load_file(run / "hf" / "step000001" / "model.safetensors").items()
    )
