import json
import subprocess
import sys

from olmo_rl.cli.main import main
from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.nn.hub import load_tokenizer


def test_it_prints_the_rows_that_training_sees_and_can_read_them_again(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Question,ground_truth,dataset\nFive fives?,025,MATH_aime\nHi,Ho,exact\n")
    assert main(["data", str(tmp_path / "a.csv")]) == 0
    printed = capsys.readouterr().out
    prompts = PromptDatasetConfig([str(tmp_path / "a.csv")]).build(load_tokenizer("tiny"))
    assert [json.loads(line) for line in printed.splitlines()] == [
        {"id": prompt.id, "messages": list(prompt.messages), "ground_truth": truth, "verifier": verifier}
        for prompt, truth, verifier in zip(prompts, ["25", "Ho"], ["math", "exact"], strict=True)
    ]
    (tmp_path / "again.jsonl").write_text(printed)
    assert main(["data", str(tmp_path / "again.jsonl")]) == 0 and capsys.readouterr().out == printed


def test_an_unknown_verifier_is_an_error_that_names_the_row(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question,answer,verifier\nq,1,\nq,1,rubric\n")
    assert main(["data", str(tmp_path / "a.csv")]) == 2
    assert "a.csv, line 3: there is no verifier 'rubric'" in capsys.readouterr().err
    assert main(["data", str(tmp_path / "a.csv"), "--define", "rubric=exact"]) == 0
    assert main(["data", str(tmp_path / "a.csv"), "--verifier", "gsm8k"]) == 0


def test_data_and_score_read_standard_input_and_import_nothing_heavy():
    script = """
import sys
from olmo_rl.cli.main import main
assert main([sys.argv[1], "-"]) == 0
assert not {"torch", "olmo_core", "transformers", "datasets", "numpy", "sympy"} & set(sys.modules)
"""
    for command in ("data", "score"):
        row = b'{"question": "q", "completion": "Answer: 1", "ground_truth": "1"}'
        assert (
            json.loads(subprocess.check_output([sys.executable, "-c", script, command], input=row))["ground_truth"]
            == "1"
        )
