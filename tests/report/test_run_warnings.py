from olmo_rl.cli.main import main
from olmo_rl.report.run_warnings import read_warnings
from olmo_rl.store.folder import RunFolder


def test_the_warnings_are_those_of_the_run_that_the_folder_holds(tmp_path, capsys):
    def train(*flags):
        return main(["train", "tiny", f"--save-folder={tmp_path}/run", *flags])

    def idle_keys():
        texts = [text for text, _ in read_warnings(RunFolder(tmp_path / "run"))]
        return [text.split()[0] for text in texts if "has no effect" in text]

    assert train("--steps=1", "--trainer.no_checkpoints=true", "--eval.samples=3") == 0
    assert idle_keys() == ["eval.samples"]
    assert capsys.readouterr().err.count("eval.samples has no effect") == 1

    # With no checkpoint, the next command starts another run.
    assert train("--steps=1", "--data_loader.max_turns=3") == 0
    assert idle_keys() == ["data_loader.max_turns"]

    assert train("--steps=2", "--data_loader.call_seconds=5", "--dataset.system_prompt=Other") == 2
    assert "data_loader.call_seconds has no effect" in (tmp_path / "run/train.log").read_text()
    assert idle_keys() == ["data_loader.max_turns"]

    assert train("--steps=2", "--eval.every=3") == 0
    assert idle_keys() == ["data_loader.max_turns", "eval.every"]
