import json
import subprocess
import sys

import pytest
import yaml

from olmo_rl.cli.main import COMMANDS, main
from olmo_rl.recipes.catalog import RECIPES


@pytest.fixture
def dry_run(capsys):
    def run(*argv):
        assert main(["train", *map(str, argv), "--dry-run"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_printed_config_runs_again_unchanged(tmp_path, dry_run, recipe):
    config = dry_run(recipe, "--train_module.max_grad_norm=null")
    assert config["train_module"]["max_grad_norm"] is None
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert dry_run(tmp_path / "config.json") == dry_run(tmp_path / "config.yaml") == config


def test_flags_reach_their_keys(dry_run):
    flags = """--model 007 --data=aime2025 --data gsm8k --steps 7 --seed 3 --max-tokens 9 --max-staleness 0
    --save-every 4 --lora-rank 8 --no-active-sampling --model.lora.alpha 4 --train_module.optim.type=lion
    --train_module.optim.lr 1e-5 --train_module.scheduler.type=constant_with_warmup --train_module.scheduler.warmup=2
    --data_loader.stop_strings=</answer> --dataset.system_prompt=no --train_module.dp_config.name=hsdp"""
    config = dry_run("tiny", *flags.split())
    loader, module, trainer = config["data_loader"], config["train_module"], config["trainer"]
    assert (config["model"]["name"], config["model"]["lora"]["rank"], config["model"]["lora"]["alpha"]) == ("007", 8, 4)
    assert (config["dataset"]["sources"], config["dataset"]["system_prompt"]) == (["aime2025", "gsm8k"], "no")
    assert [loader[key] for key in ("seed", "max_tokens", "max_staleness", "active_sampling")] == [3, 9, 0, False]
    assert loader["stop_strings"] == ["</answer>"]
    assert (trainer["max_duration"]["value"], trainer["callbacks"]["checkpointer"]["save_interval"]) == (7, 4)
    assert (module["optim"]["type"], module["optim"]["lr"], module["scheduler"]["warmup"]) == ("lion", 1e-5, 2)
    assert module["dp_config"]["name"] == "hsdp"


def test_the_quickstarts_defaults_follow_its_data_and_lora(dry_run):
    own, other = dry_run("quickstart"), dry_run("quickstart", "--data=gsm8k")
    assert (own["data_loader"]["temperature"], list(own["eval"]["sets"])) == (1.3, ["held_out"])
    assert (other["data_loader"]["temperature"], list(other["eval"]["sets"])) == (0.8, [])
    chosen = dry_run("quickstart", "--data=gsm8k", "--data_loader.temperature=1", "--eval.sets.test=gsm8k")
    assert (chosen["data_loader"]["temperature"], list(chosen["eval"]["sets"])) == (1, ["test"])
    assert dry_run("quickstart", "--lora-rank=8")["train_module"]["optim"]["lr"] == 3e-4


@pytest.mark.parametrize(
    "argv, message",
    [
        ("trian tiny", "Did you mean 'train'?"),
        ("train quikstart", "Did you mean 'quickstart'?"),
        ("train missing.yaml", "missing.yaml does not exist"),
        ("train tiny --max-token=3", "Did you mean '--max-tokens'?"),
        ("train tiny --data_loader.max_tokns=3", "Did you mean 'data_loader.max_tokens'?"),
        ("train tiny --temperature=1", "Did you mean 'eval.temperature' or 'data_loader.temperature'?"),
        ("train tiny --data_loader.max_tokens=many", "data_loader.max_tokens must be a whole number, not 'many'"),
        ("train tiny --data_loader.max_tokens=1.5", "must be a whole number"),
        ("train tiny --data_loader.active_sampling=perhaps", "must be true or false"),
        ("train tiny --train_module.optim.lr=nan", "train_module.optim.lr must be a number"),
        ("train tiny --train_module.optim.type=addamw", "Did you mean 'adamw'?"),
        ("train tiny --train_module.optim.betas=[1]", "takes 2 values"),
        ("train tiny --train_module.advantages=odd", "Choose from: batch, centered,"),
        ("train tiny --train_module.loss.name=dapoo", "Did you mean 'dapo'?"),
        ("train tiny --train_module.pp_config.degree=2", "Pipeline parallelism is not supported"),
        ("train tiny --data_loader.temperature=0", "temperature must be above 0"),
        ("train tiny --data_loader.samples_per_prompt=1", "samples_per_prompt must be at least 2"),
        ("train tiny --lora-rank=1000000000", "lora.rank must be at most"),
        ("train tiny --threads=1000000", "threads must be at most"),
        ("train tiny --data_loader.engine.count=1000000", "engine.count must be at most"),
        ("train tiny --data_loader.engine.max_sequences=1000000000", "engine.max_sequences must be at most"),
        ("train tiny --data_loader.tool_workers=1000000", "tool_workers must be at most"),
        ("train tiny --train_module.epochs=1000000000", "epochs must be at most"),
        ("train tiny --eval.max_tokens=1000000000", "max_tokens must be at most"),
        ("train tiny --trainer.callbacks.export.every=-1", "or null for none"),
        ("train tiny --trainer.checkpointer.save_thread_count=-1", "save_thread_count must be from 1"),
        ("train tiny --train_module.optim.weight_decay=-1", "optim.weight_decay must be a number from 0 up"),
        ("train tiny --train_module.optim.betas=[0.9,1.5]", "optim.betas must be"),
        ("train tiny --save-every=0", "save_interval"),
        ("train tiny --save-folder=ftp://host/run", "must be a path"),
        ("train tiny stray", "Unexpected argument 'stray'"),
        ("audit nowhere", "not a run folder"),
        ("export nowhere out", "neither a checkpoint nor a run folder"),
        ("replay nowhere --save-folder again", "not a run folder"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capsys, argv, message):
    monkeypatch.chdir(tmp_path)
    assert main(argv.split()) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


CLEAN = "model:\n  name: tiny\ndataset:\n  sources: [gsm8k]\ntrain_module:\n  optim:\n    lr: 3e-5\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, dry_run, encoding):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "saved.YAML").write_bytes(CLEAN.replace("\n", "\r\n").encode(encoding))
    config = dry_run(tmp_path / "saved.YAML")
    assert config == dry_run(tmp_path / "clean.yaml") and config["train_module"]["optim"]["lr"] == 3e-5


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.yaml", CLEAN + "model: {}\n", "a.yaml, line 8: not valid YAML ('model' is given twice)"),
        ("a.yaml", "model:\n\tname: tiny\n", "a.yaml, line 2"),
        ("a.yaml", "", "must hold keys"),
        ("a.yaml", "dataset: {}\n", "lacks 'model'"),
        ("a.yaml", CLEAN + "format: 2\n", "Upgrade olmo-rl"),
        ("a.json", '{\n"model": 1,,}', "a.json, line 2"),
        ("a.py", "recipe = 3", "must define a function"),
    ],
)
def test_a_broken_file_is_named(tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    assert main(["train", str(tmp_path / name), "--dry-run"]) == 2
    assert message in capsys.readouterr().err


def test_a_python_recipe(tmp_path, dry_run):
    code = "from olmo_rl import load_recipe\ndef recipe():\n    return load_recipe('tiny').replace(threads=3)\n"
    (tmp_path / "mine.py").write_text(code)
    assert dry_run(tmp_path / "mine.py")["threads"] == 3


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_an_example(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"olmo-rl {command}" in capsys.readouterr().out.partition("example:")[2]


def test_help_imports_nothing_heavy():
    code = "import sys; from olmo_rl.cli.main import build_parser; build_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "olmo_core", "datasets", "pyarrow"} & set(modules)
