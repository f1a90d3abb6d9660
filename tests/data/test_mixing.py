import collections
import errno
import io
import tempfile

import pytest
from tokenizers import normalizers

from olmo_rl.data.config import PromptDatasetConfig, SourceConfig
from olmo_rl.errors import UsageError


@pytest.fixture(autouse=True)
def cache(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def rows(label, count, words=1):
    return [{"question": f"{label} {n}" * words, "answer": n, "data_source": label} for n in range(count)]


def test_weights_are_shares_of_the_prompts_that_fit(tokenizer):
    large, small = rows("large", 90) + rows("large", 50, words=99), rows("small", 7)
    sources = [SourceConfig(large, weight=0.75), SourceConfig(small, fraction=2.0, weight=0.25)]
    dataset = PromptDatasetConfig(sources, max_prompt_tokens=99).build(tokenizer)
    assert collections.Counter(prompt.source for prompt in dataset) == {"large": 90, "small": 30}
    assert len({prompt.id for prompt in dataset}) == 120 and len({prompt.tokens for prompt in dataset}) == 97
    sources[1].weight = 0.5
    assert PromptDatasetConfig(sources, max_prompt_tokens=99).build(tokenizer).fingerprint != dataset.fingerprint
    sources[1].weight = None
    with pytest.raises(UsageError, match="Some sources have a weight"):
        PromptDatasetConfig(sources).validate()


@pytest.mark.parametrize("amount", [{"fraction": 1e9}, {"fraction": 1e6}, {"count": 10**12}, {"weight": 1e300}])
def test_an_absurd_amount_is_refused(tokenizer, amount):
    other = SourceConfig(rows("b", 2), weight=1.0 if "weight" in amount else None)
    with pytest.raises(UsageError, match="limit"):
        PromptDatasetConfig([SourceConfig(rows("a", 3), **amount), other]).build(tokenizer)


def test_rows_may_be_a_list_a_dataset_or_a_function(tokenizer):
    import datasets

    listed = [{"question": "A tenth?", "answer": 0.1, "numbers": [1, 10]}]
    table = datasets.Dataset.from_list(listed).cast_column("answer", datasets.Value("float32"))
    for source in (listed, table, lambda: iter(listed)):
        assigned = PromptDatasetConfig()
        assigned.sources = [source]
        for config in (assigned, PromptDatasetConfig(source), PromptDatasetConfig([SourceConfig(source)])):
            [prompt] = config.build(tokenizer)
            assert (prompt.ground_truth, prompt.columns["numbers"]) == ("0.1", [1, 10])
        assert PromptDatasetConfig.from_dict(assigned.as_config_dict()) == PromptDatasetConfig([source])
    with pytest.raises(UsageError, match="row 1: expected a dict"):
        PromptDatasetConfig([lambda: [3]])


def test_a_full_temporary_folder_is_named(tokenizer, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    config = PromptDatasetConfig(rows("a", 3))
    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(UsageError, match="No space left.*TMPDIR"):
        config.build(tokenizer)


def test_a_prompt_and_reply_past_the_context_are_named(tokenizer, caplog):
    dataset = PromptDatasetConfig(rows("a", 3) + rows("é", 1, words=5)).build(tokenizer)
    longest = max(len(prompt.tokens) for prompt in dataset)
    dataset.warn_past_context(longest + 20, 20)
    assert not caplog.messages
    dataset.warn_past_context(longest + 20, 21)
    assert (
        f"{longest} tokens" in caplog.text and "line 4" in caplog.text and f"context of {longest + 20}" in caplog.text
    )


@pytest.mark.parametrize("normalizer", [normalizers.Lowercase(), normalizers.Replace("\n", " "), normalizers.NFKC()])
def test_a_tokenizer_that_loses_text_is_refused(tokenizer, normalizer):
    tokenizer.backend_tokenizer.normalizer = normalizer
    with pytest.raises(UsageError, match="tokenizer loses text"):
        PromptDatasetConfig(rows("x²", 1)).build(tokenizer)
