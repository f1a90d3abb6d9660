import json
import subprocess
import sys

import pytest
from tokenizers.processors import TemplateProcessing

from olmo_rl.chat.templates import TEMPLATES
from olmo_rl.data.config import PromptDatasetConfig, SourceConfig
from olmo_rl.errors import UsageError


@pytest.fixture
def write(tmp_path):
    def write(questions, name="a.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps({"prompt": q, "answer": 1}) + "\n" for q in questions))
        return str(tmp_path / name)

    return write


def ids(dataset):
    return [prompt.id for prompt in dataset]


def test_sources_mix_by_fraction_and_count(write, tokenizer):
    file = write(f"q{n}" for n in range(20))
    sources = [SourceConfig(file, fraction=0.25), SourceConfig(file, count=3), file, SourceConfig(file, fraction=2.5)]
    config = PromptDatasetConfig(sources)
    mixed = ids(config.build(tokenizer))
    assert len(mixed) == len(set(mixed)) == 5 + 3 + 20 + 50
    assert ids(config.merge([]).build(tokenizer)) == mixed
    assert ids(config.replace(seed=1).build(tokenizer))[:5] != mixed[:5]
    assert set(mixed[:5]) < set(ids(PromptDatasetConfig([file]).build(tokenizer)))


def test_order_depends_only_on_seed_and_epoch(write, tokenizer):
    first, second = (PromptDatasetConfig([write(map(str, range(30)))]).build(tokenizer) for _ in range(2))
    order = list(first.order(3, 1))
    assert sorted(order) == list(range(30)) and order == list(second.order(3, 1))
    assert order != list(first.order(3, 0)) and order != list(first.order(4, 1))
    assert first[first.order(3, 1)[0]].id.startswith(f"{order[0] + 1}-")


def test_long_prompts_are_skipped_and_counted(write, tokenizer, caplog):
    config = PromptDatasetConfig([write(["x" * 50, "x" * 51, "x"])])
    whole = config.build(tokenizer)
    limit = len(whole[0].tokens)
    dataset = config.replace(max_prompt_tokens=limit).build(tokenizer)
    assert (ids(dataset), dataset.skipped) == ([whole[0].id, whole[2].id], 1)
    assert "Skipped 1 of 3" in caplog.text and "line 2" in caplog.text
    with pytest.raises(UsageError, match="All 3 prompts"):
        config.replace(max_prompt_tokens=2).build(tokenizer)


def test_the_fingerprint_follows_content_not_names(write, tokenizer):
    def fingerprint(questions, name="a.jsonl", **options):
        return PromptDatasetConfig([write(questions, name)], **options).build(tokenizer).fingerprint

    assert fingerprint("ab") == fingerprint("ab", "b.json")
    others = [fingerprint("ab", **{key: "role_tags"}) for key in ("chat_template", "system_prompt", "verifier")]
    assert len({fingerprint("ab"), fingerprint("ba"), *others}) == 5


def rendered(config, tokenizer):
    return tokenizer.decode(list(config.build(tokenizer)[0].tokens))


def test_the_default_template_is_the_tokenizers(write, tokenizer):
    prompt = PromptDatasetConfig([write(["Hi"])]).build(tokenizer)[0]
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert list(prompt.tokens) == expected["input_ids"]
    tokenizer.chat_template = None
    with pytest.raises(UsageError, match="no chat template.*role_tags"):
        PromptDatasetConfig([write(["Hi"])]).build(tokenizer)


@pytest.mark.parametrize(
    "name, ending",
    {
        "role_tags": "<|user|>\n{{ 1 }}?\n<|assistant|>\n",
        "chatml_boxed": "\\boxed{}.<|im_end|>\n<|im_start|>assistant\n",
        "answer_line": '"Answer:" and then only the final answer.\n\n',
        "think_answer": "</answer>.\n\nUser: {{ 1 }}?\nAssistant: <think>",
    }.items(),
)
def test_built_in_templates(write, tokenizer, name, ending):
    text = rendered(PromptDatasetConfig([write(["{{ 1 }}?"])], chat_template=name), tokenizer)
    assert text.endswith(ending) and text.count("{{ 1 }}?") == 1 and "system" not in text


@pytest.mark.parametrize("system_prompt, expected", [(None, "Old.|Hi|"), ("New.", "New.|Hi|"), ("", "Hi|")])
def test_a_template_file_and_the_system_prompt(write, tokenizer, tmp_path, system_prompt, expected):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}|{% endfor %}\r\n", encoding="utf-16")
    file = write([[{"role": "system", "content": "Old."}, {"role": "user", "content": "Hi"}]])
    config = PromptDatasetConfig([file], chat_template=str(tmp_path / "t.jinja"), system_prompt=system_prompt)
    assert rendered(config, tokenizer) == expected


@pytest.mark.parametrize("template_writes, tokenizer_adds", [(1, True), (1, False), (0, True), (2, True), (0, False)])
def test_double_bos(write, tokenizer, template_writes, tokenizer_adds):
    has_bos = bool(template_writes or tokenizer_adds)
    if has_bos:
        tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    if tokenizer_adds:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
        assert tokenizer.encode("Hi")[0] == bos
    tokenizer.chat_template = "{{ bos_token }}" * template_writes + "{{ messages[0].content }}"
    config = PromptDatasetConfig([write(["Hi"])])
    assert rendered(config, tokenizer) == "<s>" * has_bos + "Hi"
    for name in TEMPLATES:
        text = rendered(config.replace(chat_template=name), tokenizer)
        assert (text.count("<s>"), text.startswith("<s>")) == (has_bos, has_bos)


def test_a_sources_verifier_comes_before_the_datasets(write, tokenizer):
    file = write("a")
    dataset = PromptDatasetConfig([file, SourceConfig(file, verifier=["A", "b"])], verifier="gsm8k").build(tokenizer)
    assert [prompt.verifiers for prompt in dataset] == [("gsm8k",), ("a", "b")]
    assert dataset.verifiers == {"gsm8k", "a", "b"} and dataset.verifier_rows["b"].endswith("a.jsonl, line 1")


@pytest.mark.parametrize(
    "config, message",
    [
        (PromptDatasetConfig(), "no data"),
        (PromptDatasetConfig(["absent.csv"]), "no file 'absent.csv'"),
        (PromptDatasetConfig([SourceConfig("gsm8k", 0.5, 3)]), "both a fraction and a count"),
        (PromptDatasetConfig([SourceConfig("gsm8k", count=0)]), "must be above 0"),
        (PromptDatasetConfig(["gsm8k"], chat_template="role-tags"), "Did you mean 'role_tags'"),
    ],
)
def test_mistakes_are_refused(config, message):
    with pytest.raises(UsageError, match=message):
        config.build(tokenizer=None)


@pytest.mark.full
def test_a_million_rows_take_less_memory_than_their_file(write, tmp_path):
    script = """
import resource, sys
from olmo_rl import PromptDatasetConfig, load_tokenizer
tokenizer = load_tokenizer("tiny")
PromptDatasetConfig([sys.argv[1]]).build(tokenizer)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
dataset = PromptDatasetConfig([sys.argv[2]]).build(tokenizer)
print(len(dataset), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    files = [write("a", "small.jsonl"), write(f"What is {n} + 1?" for n in range(1_000_000))]
    count, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", script, *files]).split())
    assert count == 1_000_000 and kilobytes * 1024 < (tmp_path / "a.jsonl").stat().st_size
