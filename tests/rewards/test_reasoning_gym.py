import importlib.util

import pytest

from olmo_rl.data.rows import read_rows
from olmo_rl.errors import UsageError
from olmo_rl.rewards.reasoning_gym import check_entry, score_entry

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("reasoning_gym") is None, reason="needs the reasoning-gym extra"
)


def tagged(answer):
    return f"Hm.</think><answer>\n{answer}\n</answer>"


def test_a_task_is_a_source_whose_splits_and_seeds_share_no_rows():
    source = "reasoning-gym:countdown?size=5&min_numbers=3&max_numbers=3"
    train, again = list(read_rows(source)), list(read_rows(source))
    assert train == again and {(row.verifiers, row.source) for row in train} == {(("reasoning-gym",), "countdown")}
    assert all(len(row.ground_truth["metadata"]["numbers"]) == 3 for row in train)
    others = [*read_rows(source, evaluation=True), *read_rows(source + "&seed=1")]
    assert len({str(row.ground_truth["metadata"]["numbers"]) for row in train + others}) == 15

    truth = train[0].ground_truth
    check_entry(truth)
    assert score_entry(tagged(truth["answer"]), truth) == score_entry(f"Answer: {truth['answer']}", truth) == 1
    assert score_entry(tagged("1 + 1"), truth) < 0.1 and score_entry(f"<think>Answer: {truth['answer']}", truth) == 0


def test_a_grid_survives_being_stored_as_json():
    [row] = read_rows("reasoning-gym:rearc?size=1")
    assert score_entry(tagged(row.ground_truth["answer"]), row.ground_truth) == 1


@pytest.mark.parametrize("task", ["countdown", "spiral_matrix"])
def test_an_answer_is_never_run(task, tmp_path):
    [row] = read_rows(f"reasoning-gym:{task}?size=1")
    assert score_entry(tagged(f"open({str(tmp_path / 'made')!r}, 'w')"), row.ground_truth) == 0
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "name, message",
    [
        ("countdwn", "Did you mean 'countdown'"),
        ("countdown?max_number=3", "Did you mean 'max_numbers'"),
        ("countdown?min_numbers=9&max_numbers=3", "refuses these options"),
        ("countdown?size=1000000000", "size must be from 1"),
    ],
)
def test_mistakes(name, message):
    with pytest.raises(UsageError, match=message):
        list(read_rows(f"reasoning-gym:{name}"))


@pytest.mark.full
def test_every_task_scores_its_own_answer_as_the_library_does():
    from reasoning_gym.factory import DATASETS, create_dataset

    different = []
    for task in sorted(set(DATASETS) - {"composite"}):
        dataset = create_dataset(task, size=1, seed=0)
        [entry], [row] = dataset, read_rows(f"reasoning-gym:{task}?size=1")
        answer = entry["answer"]
        if answer and score_entry(tagged(answer), row.ground_truth) != dataset.score_answer(answer, entry):
            different.append(task)
    assert not different
