import dataclasses
import json

import pyarrow.parquet as pq
import pytest

from olmo_rl.errors import UsageError
from olmo_rl.store import rollouts
from olmo_rl.store.metrics import MetricsWriter, read_metrics
from olmo_rl.store.rollouts import StepRollouts, read_groups, write_groups
from olmo_rl.types import Group, Prompt, Turn
from tests.groups import episode, group

RECORD = StepRollouts(
    step=3,
    trained=(group(episode([1, 2], 0.1, text="é\x00<b>", correct=True), episode([3], -2.5, "length", masked="cut")),),
    filtered=(),
    failed=(group(episode([], 0.0, None, fault="timeout"), id=4),),
    admitted=6,
    pending=(2, 5),
    temperature=0.7,
    max_staleness=1,
)


def test_rollouts_come_back_whole(tmp_path):
    write_groups(tmp_path / "file", RECORD)
    assert read_groups(tmp_path / "file", StepRollouts) == RECORD


def test_turns_parts_and_columns_come_back_whole(tmp_path):
    turns = (Turn(1, (7, 8), kept=2), Turn(2))
    prompt = Prompt("p", (1, 2), columns={"level": [1, None], "é": {"a": 0.5}}, row_id="17")
    scored = episode(
        [1, 2, 3],
        0.5,
        parts={"math": 1.0, "mine/length": 0.25},
        turns=turns,
        transcript=({"role": "user", "content": "é"},),
        env_state="[1]",
    )
    record = dataclasses.replace(RECORD, trained=(Group(0, 0, prompt, (scored, episode([3], 0.0))),))
    write_groups(tmp_path / "file", record)
    assert read_groups(tmp_path / "file", StepRollouts) == record


def test_a_file_of_the_first_format_gets_defaults(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rollouts.FORMAT, "version", 1)
        write_groups(tmp_path / "file", RECORD)
    first_columns = pq.read_table(tmp_path / "file").drop_columns(
        ["row_id", "columns", "parts", "turns", "transcript", "env_state"]
    )
    pq.write_table(first_columns, tmp_path / "file")
    assert read_groups(tmp_path / "file", StepRollouts) == RECORD
    assert rollouts.read_table(tmp_path / "file", ["turns"])[1].to_pylist() == [{"turns": []}] * 3


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rollouts.FORMAT, "version", 99)
        write_groups(tmp_path / "file", RECORD)
    with pytest.raises(UsageError, match="format 99"):
        read_groups(tmp_path / "file", StepRollouts)


def test_a_step_is_one_row_however_many_parts_it_arrives_in(tmp_path):
    path = tmp_path / "metrics.jsonl"
    writer = MetricsWriter(path, 0)
    for step, metrics in [(0, {"a": 0}), (1, {"a": 1, "_hidden": 0}), (1, {"b": float("nan")}), (2, {"a": 2})]:
        writer.write(step, metrics)
    MetricsWriter(path, resumed_step=1).write(1, {"a": 9, "c": 3})
    assert list(map(json.loads, path.read_text().splitlines())) == [{"step": 1, "a": 1, "b": None, "c": 3}]


def test_a_row_cut_anywhere_gives_no_wrong_value(tmp_path):
    first, second = {"step": 1, "a": 1.5}, {"step": 2, "a": 2.25, "b": 1234}
    for length in range(len(json.dumps(second)) + 1):
        (tmp_path / "file").write_text(json.dumps(first) + "\n" + json.dumps(second)[:length])
        rows = read_metrics(tmp_path / "file")
        assert rows[0] == first and all(row.items() <= second.items() for row in rows[1:])
