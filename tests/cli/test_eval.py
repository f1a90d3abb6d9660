import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from olmo_rl import load_recipe
from olmo_rl.cli.eval_plans import _with_runs_verifier
from olmo_rl.cli.main import main
from olmo_rl.nn.hub import model_folder, stop_tokens
from tests.engines import vllm_on_cpu
from tests.envs.mine import TwoTurns

GREEDY = ["--temperature", "0", "--engine.precision=float32"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text("question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(4)))
    return ["--data", "sums.csv"]


def samples(out):
    return [json.loads(line) for line in Path(out, "samples.jsonl").read_text().splitlines()]


def assert_greedy_as_transformers(folder, out):
    """One pass over prompt and completion: each token must be the likeliest after those before it."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, stops = AutoTokenizer.from_pretrained(folder), stop_tokens(str(folder))
    for sample in samples(out):
        prompt = tokenizer.apply_chat_template(sample["messages"], add_generation_prompt=True)["input_ids"]
        tokens = sample["tokens"]
        with torch.inference_mode():
            logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        assert logits.argmax(-1).tolist() == tokens, sample["id"]
        assert sample["truncated"] == (tokens[-1] not in stops) and not set(tokens[:-1]) & set(stops)
        assert sample["completion"] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_vllm_gives_the_greedy_completions_of_transformers(data, monkeypatch):
    for name, value in vllm_on_cpu.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    command = ["eval", "tiny", *data, "--max-tokens", "12", "--temperature", "0", "--out", "a"]
    assert main([*command, *vllm_on_cpu.OVERRIDES]) == 0
    assert len(samples("a")) == 4
    assert_greedy_as_transformers(model_folder("tiny"), "a")


def test_a_folder_is_evaluated_compared_and_never_mistaken_for_another(data, capsys):
    shutil.copytree(model_folder("tiny"), "model")
    command = ["eval", "model", *data, "--max-tokens", "12", *GREEDY, "--out", "a"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(Path("a/summary.json").read_text())
    assert_greedy_as_transformers("model", "a")

    Path("v.py").write_text("def generous(completion, ground_truth): return True")
    flags = ["--max-tokens", "2", "--samples", "2", "--verifier", "v.py:generous", "--compare", "a"]
    assert main(["eval", "tiny", *data, *flags]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["comparison"]["avg_at_k"]["difference"] == 1 and "+100.0 points" in err
    assert main(["eval", "a", "--compare", str(next(Path("evals").iterdir()))]) == 0
    assert json.loads(capsys.readouterr().out)["comparison"]["avg_at_k"]["difference"] == -1
    assert main(["eval", "a", "--samples", "8"]) == 2 and "--samples changes nothing" in capsys.readouterr().err

    os.utime("model/model.safetensors", (0, 0))
    assert main(command) == 2 and "differs in: model" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [[], ["--lora-rank", "4"]], ids=["full", "lora"])
def test_a_run_is_evaluated_with_its_last_weights_and_its_system_prompt(data, lora):
    assert main(["train", "tiny", "--steps", "2", "--save-folder", "run", "--dataset.system_prompt=Count.", *lora]) == 0
    assert main(["eval", "run", *data, "--max-tokens", "6", *GREEDY, "--out", "a"]) == 0
    assert main(["export", "run", "exported", "--merge"]) == 0
    assert samples("a")[0]["messages"][0] == {"role": "system", "content": "Count."}
    assert_greedy_as_transformers("exported", "a")
    assert main(["eval", "run/step2", *data, "--max-tokens", "6", *GREEDY, "--out", "a"]) == 0


def test_a_signal_saves_the_tokens_and_the_same_command_goes_on(data):
    def signal_once_it_samples():
        while not Path("a/unfinished.json").exists():
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGTERM)

    command = ["eval", "tiny", *data, "--max-tokens", "300", "--samples", "4", "--out", "a"]
    threading.Thread(target=signal_once_it_samples, daemon=True).start()
    with pytest.raises(SystemExit, match="143"):
        main(command)
    assert json.loads(Path("a/unfinished.json").read_text())["partials"] and not Path("a/summary.json").exists()
    assert main(command) == 0 and len(samples("a")) == 16


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--samples", "0"], "samples must be at least 1"),
        (["--top-p", "1.5"], "top_p must be"),
        (["--count", "5"], "has only 4 problems"),
        (["--sample", "2"], "no option --sample"),
        (["--engine.knd=vllm"], "kind"),
        (["--verifier", "maths"], "Did you mean 'math'"),
        (["--compare", "absent"], "not a finished evaluation"),
        (["--out", "sums.csv"], "Cannot write in sums.csv"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(data, capsys, flags, message):
    assert main(["eval", "tiny", *data, *flags]) == 2
    assert message in capsys.readouterr().err and os.listdir() == ["sums.csv"]


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name, count, verifier", [("aime_2025", 30, "math"), ("gsm8k_test", 200, "gsm8k")])
def test_smollm2_on_real_benchmarks(shared, tmp_path, name, count, verifier):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = ["--data", str(shared / f"data/{name}.jsonl"), "--count", str(count), "--verifier", verifier]
    assert main(["eval", model, *flags, "--max-tokens", "32", *GREEDY, "--out", str(tmp_path)]) == 0
    assert len(samples(tmp_path)) == count
    assert_greedy_as_transformers(model_folder(model), tmp_path)


def test_checkpoints_and_sets_make_one_table_with_the_runs_verifier_and_length(data, capsys):
    assert main(["train", "tiny", "--steps", "2", "--save-every", "1", "--save-folder", "run"]) == 0
    Path("twice.csv").write_text("id,question,answer\n" + "".join(f"{n},Digits {n % 3}!,8\n" for n in range(6)))
    capsys.readouterr()
    assert main(["eval", "run/step1", "run", *data, "--data", "twice.csv", "--out", "all"]) == 0
    out, err = capsys.readouterr()
    results = json.loads(out)["evaluations"]
    expected = [("sums.csv", "run/step1"), ("sums.csv", "run"), ("twice.csv", "run/step1"), ("twice.csv", "run")]
    assert [(result["data"], result["model"]) for result in results] == expected
    assert [line.split()[:2] for line in err.splitlines()[-4:]] == list(map(list, expected))
    assert [(result["problems"], result["samples"]) for result in results] == [(4, 1), (4, 1), (3, 2), (3, 2)]
    assert "6 rows of twice.csv repeat 3 distinct problems" in err
    first, second = results[2:]
    assert samples(second["folder"])[0]["verifier"] == ["digits"] and second["settings"]["max_tokens"] == 8
    assert second["comparison"]["other"] == first["folder"] and "comparison" not in first
    gain = second["comparison"]["mean_reward"]["difference"]
    assert gain == pytest.approx(second["mean_reward"] - first["mean_reward"])


def test_a_named_benchmark_does_not_take_the_runs_verifier():
    run = load_recipe("quickstart")
    assert _with_runs_verifier("mine.csv", run).verifier == "gsm8k"
    assert _with_runs_verifier("humaneval", run).verifier is _with_runs_verifier("aime2025", run).verifier is None


def test_an_evaluation_keeps_the_date_on_which_it_began(data, monkeypatch, capsys):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }} {{ mood }}")
    command = ["eval", "tiny", *data, "--max-tokens", "2", "--chat-template", "dated.jinja"]
    for day in ("2025-01-31", "2025-02-01"):
        monkeypatch.setattr("olmo_rl.chat.renderer.today", lambda day=day: day)
        assert main([*command, "--template-variable", "mood=false"]) == 0
        assert json.loads(capsys.readouterr().out)["settings"]["date"] == "2025-01-31"
    assert len(os.listdir("evals")) == 1


def test_a_guess_in_thinking_that_the_prompt_opened_is_no_answer_here_or_in_score(data, monkeypatch, capsys):
    monkeypatch.setattr("olmo_rl.chat.renderer.PromptRenderer.reply_text", lambda *_: "Maybe \\boxed{1}. Or")
    assert main(["eval", "tiny", *data, "--max-tokens=2", "--chat-template=role_tags_think", "--out=a"]) == 0
    assert json.loads(capsys.readouterr().out)["no_answer_rate"] == 1
    assert main(["score", "a/samples.jsonl"]) == 0
    assert "0 of 4 correct" in capsys.readouterr().err


def test_a_run_is_evaluated_in_its_environment_and_goes_on_between_turns(data, monkeypatch):
    flags = ["--max-tokens=80", "--data_loader.max_turn_tokens=6", "--data_loader.env=tests.envs.mine:TwoTurns"]
    flags += ["--data_loader.prompts_per_step=1", "--data_loader.samples_per_prompt=4", "--no-active-sampling"]
    assert main(["train", "tiny", "--steps=1", "--save-folder=run", *flags]) == 0
    command = ["eval", "run", *data, *GREEDY]
    assert main([*command, "--out=whole"]) == 0
    assert json.loads(Path("whole/summary.json").read_text())["mean_turns"] == 2

    monkeypatch.setattr(TwoTurns, "steps_in_this_process", 0)
    monkeypatch.setenv("SIGNAL_AT_STEP", "3")
    with pytest.raises(SystemExit, match="143"):
        main([*command, "--out=parts"])
    assert Path("parts/unfinished.json").exists() and not Path("parts/summary.json").exists()
    assert main([*command, "--out=parts"]) == 0
    assert samples("parts") == samples("whole") and len(samples("whole")) == 4
