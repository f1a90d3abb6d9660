import json
import runpy

import pytest
import torch
from olmo_core.train import Duration
from safetensors.torch import load_file

from olmo_rl.data.sft import SftDatasetConfig
from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.recipes.sft import sft
from olmo_rl.run.start import start_run
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics
from tests.conftest import ROOT
from tests.jobs import Job, assert_whole, metric, train_tiny
from tests.learner.helpers import assert_same, hf_model
from tests.nn.test_native import LAYOUTS, stock_checkpoint

TURNS = [("user", "1?"), ("assistant", "<think>a</think>One"), ("user", "2?"), ("assistant", "Two")]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}
DROPS_THINKING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>"
    "{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


@pytest.fixture
def rows(tmp_path):
    def write(*records):
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        return [str(tmp_path / "chats.jsonl")]

    return write


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (None, [["<think>a</think>One", "Two"]]),
        ("role_tags", [["<think>a</think>One", "Two"]]),
        (DROPS_THINKING, [["<think>a</think>One"], ["Two"]]),
        ("chatml_boxed", [["<think>a</think>One"], ["Two"]]),
        ("think_answer", [["a</think>One"], ["Two"]]),
    ],
)
def test_each_reply_follows_the_prompt_that_sampling_would_give(rows, template, replies):
    tokenizer = load_tokenizer("tiny")
    dataset = SftDatasetConfig(rows(CHAT), chat_template=template).build(tokenizer)
    [conversation] = dataset.conversations
    found, prompts = [], []
    for tokens, spans in conversation.sequences:
        found.append([tokenizer.decode(list(tokens[start:end])) for start, end in spans])
        prompts += [tuple(tokens[:start]) for start, _ in spans]
    assert found == [[f"{reply}<|im_end|>" for reply in sequence] for sequence in replies]
    renderer = dataset.renderer
    assert prompts == [renderer.tokens(renderer.text(CHAT["messages"][:length])) for length in (1, 3)]


def test_rows_may_be_a_prompt_and_a_reply_and_need_a_reply(rows, caplog):
    tokenizer = load_tokenizer("tiny")
    tokenizer.chat_template = None
    plain = {"system": "S", "instruction": "Add", "input": "1 1", "output": 2}
    dataset = SftDatasetConfig(rows(plain, {"prompt": "x" * 99, "completion": "y"}), max_tokens=80).build(tokenizer)
    [[(tokens, _)]] = [conversation.sequences for conversation in dataset.conversations]
    assert tokenizer.decode(list(tokens)) == "<|system|>\nS\n<|user|>\nAdd\n\n1 1\n<|assistant|>\n2<|im_end|>"
    assert "Skipped 1 of 2" in caplog.text
    with pytest.raises(UsageError, match="line 1: no reply from the assistant"):
        SftDatasetConfig(rows({"prompt": "q"})).build(tokenizer)


def test_the_loss_is_transformers_on_the_assistants_turns_and_a_run_resumes_to_the_same_bits(rows, tmp_path):
    def train(name, steps):
        config = sft()
        config.model.name, config.dataset.sources = "tiny", rows(CHAT, {"prompt": "3?", "completion": "Three"})
        config.train_module = config.train_module.replace(precision="float32", scheduler=None)
        config.trainer = config.trainer.replace(save_folder=str(tmp_path / name), max_duration=Duration.steps(steps))
        start_run(config)
        return load_file(RunFolder(tmp_path / name).exported(steps) / "model.safetensors")

    train("resumed", 1)
    assert_same(train("resumed", 2), train("straight", 2))

    losses, model = [], hf_model("tiny")
    for turns in (TURNS, [("user", "3?"), ("assistant", "Three")]):
        ids, is_reply = [], []
        for role, content in turns:
            opening, body = [257, *f"{role}\n".encode()], [*content.encode(), 258]
            ids += opening + body
            is_reply += [False] * len(opening) + [role == "assistant"] * len(body)
        logits = model(torch.tensor([ids])).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")[is_reply[1:]])
    first, second = read_metrics(RunFolder(tmp_path / "straight").metrics)
    assert first["train/loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
    assert second["train/loss"] < first["train/loss"]


@pytest.mark.full
def test_an_olmo_core_checkpoint_is_fine_tuned_and_reinforced_on_two_ranks(rows, tmp_path):
    stock_checkpoint(LAYOUTS["olmo3"], tmp_path / "pretrained")
    (data,) = rows(CHAT, *({"prompt": f"{number}?", "completion": "1" * number} for number in range(1, 8)))
    flags = ["--model", tmp_path / "pretrained", "--model.tokenizer=tiny", "--data", data, "--steps=3"]
    flags += ["--train_module.precision=float32", "--train_module.pack_tokens=48", "--train_module.optim.lr=1e-3"]
    for ranks in (1, 2):
        Job(tmp_path / f"sft{ranks}", "train", "sft", *flags, ranks=ranks).succeed()
    losses = metric(tmp_path / "sft2", "train/loss")
    assert losses == pytest.approx(metric(tmp_path / "sft1", "train/loss"), abs=1e-4) and losses[-1] < losses[0]
    train_tiny(tmp_path / "rl", "--model", tmp_path / "sft2", "--steps=2", ranks=2).succeed()
    assert_whole(tmp_path / "rl", 2)


@pytest.mark.full
def test_the_example_goes_from_pre_training_to_an_evaluation(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "aime.jsonl").write_text('{"problem": "Find the least n with n! > 99.", "answer": "005"}')
    example = runpy.run_path(str(ROOT / "scripts" / "examples" / "pretrain_to_aime.py"))
    assert example["main"](str(tmp_path), str(tmp_path / "aime.jsonl")) == 0
    rewards = [row["scores"] for row in read_metrics(RunFolder(tmp_path / "rl").metrics)]
    assert len(rewards) == 10 and sum(rewards) / 10 > 0.1
    assert len((tmp_path / "aime" / "samples.jsonl").read_text().splitlines()) == 1
