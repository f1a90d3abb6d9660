"""Each way in which the stock Trainer's bookkeeping fails on two ranks, starting from a default `TrainerConfig`."""

import dataclasses
import logging
import time

import pytest
import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_rank
from olmo_core.train import ReduceType, StepSkipRange, Trainer, TrainerConfig
from olmo_core.train.callbacks import Callback, CheckpointerCallback

from olmo_rl import load_recipe, load_tokenizer
from olmo_rl.train.lifecycle.keepalive import KEEPALIVE_METRIC
from tests.jobs import assert_whole
from tests.ranks import run_ranks

STEPS = 4


class Listener(Callback):
    def post_attach(self):
        self.seen = {}

    def log_metrics(self, step, metrics):
        self.seen.setdefault(step, {}).update(metrics)

    def record(self, name, value, reduce_type=ReduceType.mean):
        self.trainer.record_metric(name, value, reduce_type=reduce_type)


class MissingOnOneRank(Listener):
    def post_step(self):
        if get_rank() == 1 or self.step % 2:
            self.record("mean", 10.0 + 20 * get_rank())
        self.record("sum", 1.0 + get_rank(), ReduceType.sum)
        self.record("max", -3.0 - get_rank(), ReduceType.max)
        self.record("norm", 3.0 + get_rank(), ReduceType.l2_norm)


class DifferentNames(Listener):
    def post_step(self):
        self.record(*[("small", 10.0), ("large", 1000.0)][get_rank()])


class LateOnRankZero(Listener):
    def post_step(self):
        if get_rank() == 0 and self.step >= 3:
            self.record("late", 7.0)


class SavesEveryStep(Listener):
    def pre_train(self):
        self.trainer.callbacks["checkpointer"].save_interval = 1


class CancelsOnOneRank(Listener):
    def post_step(self):
        if get_rank() == 1 and self.step == 2:
            self.trainer.cancel_run("asked to")


class SlowOpOnOneRank(Listener):
    def post_step(self):
        def add_up(step=self.step):
            total = torch.ones(1)
            dist.all_reduce(total, group=self.trainer.bookkeeping_pg)
            time.sleep(0.3 * get_rank())
            self.seen.setdefault(step, {})["total"] = total.item()

        self.trainer.run_bookkeeping_op(add_up, op_name="add_up", allow_multiple=False)


class SkipsOnOneRank(Listener):
    def pre_train(self):
        if get_rank() == 1:
            self.trainer.steps_to_skip = [StepSkipRange(2, 3)]


def build(folder, listener):
    recipe = load_recipe("tiny")
    recipe.dataset.sources = ["tests.train.test_bookkeeping:rows"]
    module = recipe.train_module.build(recipe.model)
    dataset = recipe.dataset.build(load_tokenizer("tiny"))
    loader = recipe.data_loader.build(dataset, dp_process_group=module.dp_process_group)
    return TrainerConfig(save_folder=str(folder)).with_callback("listener", listener).build(module, loader)


def rows():
    return [{"prompt": f"Digits {n}!", "answer": 8} for n in range(4 * STEPS)]


def fit(folder, listener):
    trainer = build(folder, listener())
    trainer.fit()
    return trainer.callbacks["listener"].seen


def by_step(name, seen):
    return [seen.get(step, {}).get(name) for step in range(1, STEPS + 1)]


@pytest.mark.parametrize(
    "listener, expected",
    [
        (MissingOnOneRank, {"mean": [20, 30, 20, 30], "sum": [3] * 4, "max": [-3] * 4, "norm": [5] * 4}),
        (DifferentNames, {"small": [10] * 4, "large": [1000] * 4}),
        (LateOnRankZero, {"late": [None, None, 7, 7]}),
        (SlowOpOnOneRank, {"total": [2] * 4}),
        (CancelsOnOneRank, {KEEPALIVE_METRIC: [0, 0, None, None]}),
        (SkipsOnOneRank, {KEEPALIVE_METRIC: [0] * 4, "optim/skipped_updates": [0, None, 0, 0]}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_all_ranks_finish_with_the_right_values(tmp_path, listener, expected):
    for seen in run_ranks(fit, 2, tmp_path, listener):
        assert {name: by_step(name, seen) for name in expected} == expected
    assert_whole(tmp_path, 2 if listener is CancelsOnOneRank else STEPS)


def test_a_saves_duration_reaches_its_own_step(tmp_path):
    first, second = run_ranks(fit, 2, tmp_path, SavesEveryStep)
    durations = by_step("checkpoint/save_duration_s", first)
    assert all(durations) and durations == by_step("checkpoint/save_duration_s", second)
    assert sorted(path.name for path in tmp_path.glob("step*")) == ["step2", "step3", "step4"]


def test_attaching_logs_each_change(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "olmo_rl"):
        build(tmp_path, Listener())
    changed = {message.split()[1] for message in caplog.messages if message.startswith("Set ")}
    assert changed == {
        "CheckpointerCallback.save_async",
        "CheckpointerCallback.pre_train_checkpoint",
        "GarbageCollectorCallback.enabled",
        "Trainer.async_bookkeeping",
        "Trainer.cancel_check_interval",
        "Trainer.metrics_collect_interval",
        "Trainer.max_duration",
    }


@pytest.mark.parametrize(
    "owner, names",
    [
        (Trainer, "_metrics _metrics_reduce_type _log_metrics _check_and_pass_on_metrics _cancel_reason"),
        (CheckpointerCallback, "_checkpoints _ephemeral_checkpoints _latest_checkpoint_step _remove_old_checkpoints"),
    ],
)
def test_the_private_names_that_we_use_have_not_moved(owner, names):
    assert set(names.split()) <= {*dir(owner), *(field.name for field in dataclasses.fields(owner))}
