"""Signals, crashes and full disks lose nothing, with real processes."""

import functools
import os
import resource
import signal

import pytest
from olmo_core.train import Checkpointer

from olmo_rl.engines.pool import EnginePool
from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.metrics import MetricsWriter
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups
from olmo_rl.train.lifecycle import saving
from tests.jobs import EVAL, STAGGERED, assert_whole, metric, mishap, same_weights, train_tiny, verifier, wait_until

SYNCHRONOUS = ["--steps=6", "--max-staleness=0", "--save-every=2", "--train_module.loss.kl_weight=0.01"]
SYNCHRONOUS += ["--train_module.reference.update_every=1", "--train_module.optim.lr=1e-3"]
LONG = ["--steps=4", "--max-staleness=2", "--max-tokens=300", "--save-every=2", STAGGERED, verifier("right_when_odd")]
LONG += ["--data_loader.engine.take_turns=false", "--train_module.optim.lr=1e-4", "--data_loader.samples_per_prompt=4"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted") / "run"
    train_tiny(folder, *SYNCHRONOUS).succeed()
    return folder


def strike_before(owner, name, when, number=signal.SIGKILL):
    """Runs in the job: signals it when `owner.name` is called with arguments that `when` accepts."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        if when(*args):
            os.killpg(0, number)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def kill_in_a_save():
    strike_before(saving, "write_checksums", lambda folder, *_: "step4" in str(folder))


def kill_before_a_save_is_sealed():
    strike_before(Checkpointer, "_save_metadata", lambda _, folder, __: "step4" in str(folder))


def kill_between_a_save_and_its_metrics():
    strike_before(MetricsWriter, "write", lambda _, step, metrics: step == 4 and "time/saving" in metrics)


def terminate_at_request(request_id):
    strike_before(EnginePool, "generate", lambda _, request: request_id in request.id, signal.SIGTERM)


def fill_the_disk(checkpoint="step4"):
    """Like a full disk, this fails a write part of the way."""
    original = saving.save_state_dict

    def save(folder, *args, **kwargs):
        if checkpoint in str(folder):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        return original(folder, *args, **kwargs)

    saving.save_state_dict = save


@pytest.mark.parametrize(
    "flags, prepare, status, checkpoint",
    [
        pytest.param([mishap("SIGINT", "pre_optim_step", 3)], None, 130, 3, id="Ctrl-C in a step"),
        pytest.param([], functools.partial(terminate_at_request, "group-14"), 143, None, id="SIGTERM in a wave"),
        pytest.param([mishap("SIGKILL", "post_step", 3)], None, -9, 2, id="kill after a step"),
        pytest.param([], kill_in_a_save, -9, 2, id="kill in a save"),
        pytest.param([], kill_before_a_save_is_sealed, -9, 2, id="kill at the end of a save"),
        pytest.param([], kill_between_a_save_and_its_metrics, -9, 4, id="kill before the metrics row"),
        pytest.param([], fill_the_disk, 1, 2, id="full disk"),
    ],
)
def test_a_synchronous_run_resumes_to_the_same_bits(tmp_path, uninterrupted, flags, prepare, status, checkpoint):
    run = tmp_path / "run"
    job = train_tiny(run, *SYNCHRONOUS, *flags, prepare=prepare)
    assert job.wait() == [status], job.output()
    assert "Traceback" not in job.output()
    assert checkpoint is None or RunFolder(run).checkpoint_steps()[-1] == checkpoint
    assert status != 1 or "saved before is intact" in job.output()
    train_tiny(run, *SYNCHRONOUS).succeed()
    assert_whole(run, 6)
    assert same_weights(run, uninterrupted)


def count_tokens_at_close(file):
    original = EnginePool.close

    async def close(self):
        file.write_text(str(await self.tokens_generated()))
        await original(self)

    EnginePool.close = close


def terminate_and_count(request_id, file):
    terminate_at_request(request_id)
    count_tokens_at_close(file)


def stored_groups(folder):
    steps = [read_groups(folder.rollouts(step), StepRollouts) for step in folder.rollout_steps()]
    saved = read_groups(folder.checkpoint(folder.checkpoint_steps()[-1]) / LEDGER_FILE, SavedLedger)
    groups = [group for step in steps for group in step.trained + step.filtered + step.failed]
    return {group.id: group for group in [*groups, *saved.running, *saved.finished, *saved.filtered]}


@pytest.mark.parametrize(
    "flags, request_id, ranks",
    [
        pytest.param([], "group-11", (1, 1), id="before step 1"),
        pytest.param([mishap("SIGTERM", "post_checkpoint_saved", 2)], "none", (1, 2), id="just after a save"),
        pytest.param([mishap("SIGTERM", "pre_load_batch", 1, rank=1)], "none", (2, 1), id="rank 1 waits for a batch"),
    ],
)
def test_no_token_is_lost_and_partial_rollouts_go_on(tmp_path, flags, request_id, ranks):
    folder, count = RunFolder(tmp_path / "run"), tmp_path / "count"
    prepare = functools.partial(terminate_and_count, request_id, count)
    job = train_tiny(folder.path, *LONG, *flags, prepare=prepare, ranks=ranks[0])
    assert job.wait() == [143] * ranks[0], job.output()
    before = stored_groups(folder)
    assert sum(len(e.completion.tokens) for g in before.values() for e in g.episodes) == int(count.read_text()) > 0
    assert any(e.completion.tokens and not e.completion.finish for g in before.values() for e in g.episodes)

    train_tiny(folder.path, *LONG, ranks=ranks[1]).succeed()
    assert_whole(folder.path, 4)
    after = stored_groups(folder)
    for group in before.values():
        for old, new in zip(group.episodes, after[group.id].episodes, strict=True):
            for field in ("tokens", "logprobs", "versions"):
                start = getattr(old.completion, field)
                assert getattr(new.completion, field)[: len(start)] == start


def longest_completion(folder):
    return max(len(e.completion.tokens) for group in stored_groups(folder).values() for e in group.episodes)


def twelve_prompts():
    return [{"prompt": f"Digits {n}!", "answer": 8} for n in range(12)]


def test_an_epoch_trains_each_prompt_once_across_a_resume_that_raises_max_tokens(tmp_path):
    folder = RunFolder(tmp_path / "run")
    flags = ["--data=tests.run.test_resume:twelve_prompts", "--data_loader.prompts_per_step=2", "--no-active-sampling"]
    flags += ["--steps=6", "--save-every=3", "--max-staleness=2"]
    assert train_tiny(folder.path, *flags, mishap("SIGKILL", "post_step", 4)).wait() == [-9]
    assert len(stored_groups(folder)) > 8
    assert longest_completion(folder) == 8
    train_tiny(folder.path, *flags, "--max-tokens=16").succeed()
    assert longest_completion(folder) == 16
    assert_whole(folder.path, 6)
    groups = stored_groups(folder).values()
    assert len(groups) == len({group.prompt.id for group in groups}) == 12


def test_an_interrupted_evaluation_is_finished_after_the_resume(tmp_path):
    folder = RunFolder(tmp_path / "run")
    flags = ["--steps=2", *EVAL, "--eval.max_tokens=200", STAGGERED]
    job = train_tiny(folder.path, *flags, ranks=2)
    samples = folder.evaluation(2, "digits") / "samples.jsonl"
    wait_until(lambda: samples.exists() and samples.stat().st_size)
    os.killpg(job.processes[0].pid, signal.SIGINT)
    assert job.wait() == [130, 130]
    assert not (samples.parent / "summary.json").exists()
    done = samples.read_text().splitlines()
    train_tiny(folder.path, *flags).succeed()
    assert set(done) < set(lines := samples.read_text().splitlines()) and len(lines) == 64
    assert (samples.parent / "summary.json").exists()
    assert_whole(folder.path, 2)


@pytest.mark.parametrize(
    "flag, named",
    [
        ("--seed=3", "data_loader.seed"),
        ("--data_loader.temperature=0.5", "data_loader.temperature"),
        ("--model=tiny-llama", "model.name"),
        ("--dataset.system_prompt=Hello", "dataset"),
        ("--train_module.optim.type=lion", "train_module.optim.type"),
    ],
)
def test_a_setting_that_would_corrupt_the_run_is_refused(uninterrupted, flag, named):
    config = (uninterrupted / "config.json").read_text()
    job = train_tiny(uninterrupted, *SYNCHRONOUS, flag)
    assert job.wait() == [2] and named in job.output()
    assert (uninterrupted / "config.json").read_text() == config


def test_a_folder_in_use_is_refused(tmp_path):
    first = train_tiny(tmp_path / "run", mishap("hang", "post_step", 1))
    try:
        wait_until(RunFolder(tmp_path / "run").rollout_steps)
        (tmp_path / "alias").symlink_to(tmp_path / "run")
        second = train_tiny(tmp_path / "alias")
        assert second.wait() == [2] and "Another run is using" in second.output()
    finally:
        first.kill()


def test_a_finished_run_can_be_extended_and_keeps_its_last_checkpoints(tmp_path):
    folder = RunFolder(tmp_path / "run")
    flags = ["--save-every=1", "--trainer.callbacks.checkpointer.max_checkpoints=2"]
    for steps in (3, 3, 5):
        train_tiny(folder.path, *flags, f"--steps={steps}").succeed()
        assert_whole(folder.path, steps)
        assert folder.checkpoint_steps() == [steps - 1, steps]


def test_a_full_disk_in_the_final_save_ends_every_rank_with_the_cause(tmp_path):
    prepare = functools.partial(fill_the_disk, "step3")
    job = train_tiny(tmp_path / "run", "--steps=3", "--save-every=2", ranks=2, prepare=prepare)
    assert job.wait() == [1, 1]
    assert all("saved before is intact" in job.output(rank) and "Traceback" not in job.output(rank) for rank in (0, 1))
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [2]


def test_running_a_finished_run_again_keeps_its_config_and_evaluations(tmp_path):
    run = tmp_path / "run"
    train_tiny(run, "--steps=2", *EVAL).succeed()
    config = (run / "config.json").read_text()
    train_tiny(run, "--steps=2", *EVAL, "--save-every=7").succeed()
    job = train_tiny(run, "--steps=2", *EVAL, "--eval.samples=2", "--train_module.optim.lr=1")
    assert job.wait() == [2] and "train_module.optim.lr: 0.01 -> 1.0" in job.output() and "eval.samples" in job.output()
    assert (run / "config.json").read_text() == config


def test_a_new_run_starts_from_the_weights_of_a_checkpoint(tmp_path, uninterrupted):
    run, flags = tmp_path / "run", [f"--trainer.load_path={uninterrupted}", "--steps=1", "--train_module.optim.lr=0"]
    train_tiny(run, *flags, "--train_module.optim.type=adam", "--train_module.loss.kl_weight=1").succeed()
    assert same_weights(run, uninterrupted) and metric(run, "objective/kl_avg") == [pytest.approx(0, abs=1e-9)]
    assert_whole(run, 1)
    for flag, message in [("--trainer.load_path=nowhere", "no checkpoint"), ("--lora-rank=2", "other LoRA settings")]:
        job = train_tiny(tmp_path / "other", *flags, flag)
        assert job.wait() == [2] and message in job.output()


def test_a_fresh_start_destroys_nothing_that_the_folder_held(tmp_path):
    run = tmp_path / "run"
    kept, moved = ["step1.json", "step2/notes.txt", "eval/mine.txt"], ["metrics.jsonl", "hf/step000009/model"]
    for name in kept + moved:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("mine")
    train_tiny(run, "--steps=1").succeed()
    assert {(run / name).read_text() for name in kept + [f"earlier-1/{name}" for name in moved]} == {"mine"}
