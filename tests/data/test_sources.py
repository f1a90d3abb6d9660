import json

import pytest

from olmo_rl.data.benchmarks import BENCHMARKS
from olmo_rl.data.rows import read_rows
from olmo_rl.errors import UsageError


def answers(source, **options):
    return [row.ground_truth for row in read_rows(str(source), **options)]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    for name, answer in (("train-0", 1), ("train-1", 2), ("test", 3)):
        (folder / f"{name}.jsonl").write_text(json.dumps({"question": "q", "answer": answer}))
    return folder


def test_a_folder_keeps_its_splits_apart(folder):
    assert answers(folder) == ["1", "2"]
    assert answers(folder, evaluation=True) == answers(folder, split="test") == ["3"]
    with pytest.raises(UsageError, match="no split 'dev'"):
        answers(folder, split="dev")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """`datasets` itself loads what this maps a repository to, in place of the hub, which tests cannot reach."""
    import datasets

    real, repositories = datasets.load_dataset, {}

    def load_dataset(name, subset, split):
        files = {key: str(file) for key, file in repositories[name, subset].items()}
        return real("json", data_files=files, split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return repositories


def test_a_hub_dataset_has_a_split_for_training_and_one_for_evaluation(hub, folder):
    hub["openai/gsm8k", "main"] = {"train": folder / "train-0.jsonl", "test": folder / "test.jsonl"}
    assert (answers("gsm8k"), answers("gsm8k", evaluation=True)) == (["1"], ["3"])
    assert answers("openai/gsm8k", subset="main", split="test") == ["3"]
    assert next(read_rows("gsm8k")).verifiers == ("gsm8k",)
    with pytest.raises(UsageError, match="hub dataset nobody/nothing did not load"):
        answers("nobody/nothing")


@pytest.mark.parametrize(
    "name, copy",
    {"aime2024": "aime_2024", "aime2025": "aime_2025", "brumo2025": "brumo_2025", "math500": "math_500"}.items(),
)
def test_a_short_name_gives_the_ids_of_a_local_copy(hub, shared, name, copy):
    file = shared / "data" / f"{copy}.jsonl"
    hub[BENCHMARKS[name].repository, None] = {"train": file}
    assert [row.id for row in read_rows(name, evaluation=True)] == [row.id for row in read_rows(str(file))]


def test_a_short_name_reads_its_repository(hub, tmp_path):
    file = tmp_path / "copy.jsonl"
    file.write_text('{"problem": "What is 2 + 3?", "answer": 5}')
    hub[BENCHMARKS["aime2025"].repository, None] = {"train": file}
    [named], [copied] = read_rows("aime2025", evaluation=True), read_rows(str(file))
    assert (named.id, named.ground_truth) == (copied.id, "5")


def test_a_function_can_make_the_rows(tmp_path):
    (tmp_path / "task.py").write_text("def rows():\n    yield {'question': 'q', 'answer': 5}\ndef bad(): return [3]")
    assert answers(f"{tmp_path}/task.py:rows") == ["5"]
    with pytest.raises(UsageError, match="row 1: expected a dict"):
        answers(f"{tmp_path}/task.py:bad")
    with pytest.raises(UsageError, match="Did you mean 'rows'"):
        answers(f"{tmp_path}/task.py:row")


@pytest.mark.parametrize("source, message", [("aime25", "Did you mean 'aime2025'"), ("data/a.jsonl", "no file")])
def test_a_mistyped_name_is_refused_without_asking_the_hub(source, message):
    with pytest.raises(UsageError, match=message):
        answers(source)


@pytest.mark.parametrize(
    ("names", "training", "evaluation"),
    [
        ("math_training math_test", "math_training", "math_test"),
        ("trainset testset valid eval", "trainset", "testset"),
        ("MathTrain train2 MathTest", "MathTrain train2", "MathTest"),
        ("algebra contest latest", "algebra contest latest", "algebra contest latest"),
        ("algebra geometry ap_test_prep", None, None),
        ("train train2 extra", None, None),
        ("a_trn a_tst", "a_trn", "a_tst"),
        ("math_test", None, "math_test"),
        ("train_test", None, None),
    ],
)
def test_a_folder_gives_one_split_or_is_refused(tmp_path, caplog, names, training, evaluation):
    caplog.set_level("INFO")
    for name in names.split():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"question": "q", "answer": name}))
    for expected, for_evaluation in ((training, False), (evaluation, True)):
        if expected is None:
            with pytest.raises(UsageError, match="--split"):
                answers(tmp_path, evaluation=for_evaluation)
        else:
            assert answers(tmp_path, evaluation=for_evaluation) == expected.split()
            assert all(f"{name}.jsonl" in caplog.messages[-1] for name in names.split())


def test_a_split_or_a_subset_takes_effect_or_is_refused(hub, folder, tmp_path, caplog):
    file = tmp_path / "all.csv"
    file.write_text("question,answer,split\nq,1,train\nq,2,test\n")
    assert answers(file, split="test") == ["2"]
    assert answers(file) == ["1", "2"] and "read as one set" in caplog.text
    with pytest.raises(UsageError, match="no column names a split"):
        answers(folder / "train-0.jsonl", split="test")
    with pytest.raises(UsageError, match="Only a hub dataset has subsets"):
        answers(file, subset="main")
    hub["me/sums", None] = {"train": folder / "train-*.jsonl", "test": folder / "test.jsonl"}
    assert answers("me/sums", split="train[1:]+test") == ["2", "3"]
    with pytest.raises(UsageError, match="no split 'tset'"):
        answers("me/sums", split="tset")


def test_splits_inside_a_word_are_not_read_as_one_set(tmp_path):
    for name in ("mathtrain", "mathtest"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"question": "q", "answer": name}))
    with pytest.raises(UsageError, match="mathtrain.jsonl, mathtest.jsonl seem to be two splits"):
        answers(tmp_path)
