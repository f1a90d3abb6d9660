"""Tells what is wrong with a run, from its metrics: one warning for each fault, with the option to change.

Each check is a pure function of the rows of `metrics.jsonl` so far. It looks at several steps, and keeps quiet about
what training is already curing.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from olmo_core.train.callbacks import Callback

from olmo_rl import metric_names
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics
from olmo_rl.train.loaders.rollouts import RolloutDataLoader

log = logging.getLogger(__name__)

WINDOW = 10
"""The steps that a check looks back on."""
PATIENCE = 50
"""The same, for a run that has learned something."""

Rows = Sequence[Mapping[str, float | None]]


@dataclass(frozen=True)
class Setup:
    """What the checks must know besides metrics."""

    max_tokens: int
    max_staleness: int = 1
    reward_scale: float = 1.0
    top_p: float = 1.0
    takes_turns: bool = False
    learners: int = 1
    engines: int = 1
    devices_per_engine: int = 1


def truncation(rows: Rows, setup: Setup) -> str | None:
    recent = rows[-WINDOW:]
    stopped = _mean(recent, metric_names.STOP_RATE, 1.0)
    if len(recent) < WINDOW or stopped >= 0.5:
        return None
    # Reward beyond what the finished completions could earn shows that this task does not need them to finish.
    is_harmless = _mean(rows[-3:], metric_names.VERIFIER_REWARD) > (stopped + (1 - stopped) / 4) * setup.reward_scale
    is_passing = (
        _rise(recent, metric_names.STOP_RATE) > 0.1
        or _rise(recent, metric_names.VERIFIER_REWARD) > 0.03 * setup.reward_scale
    )
    if is_harmless or is_passing:
        return None
    return (
        f"{1 - stopped:.0%} of the completions of the last {WINDOW} steps were cut off at {setup.max_tokens} tokens. "
        "Raise --max-tokens, or check that the chat template lets the model end its turn."
    )


def filtering(rows: Rows, setup: Setup) -> str | None:
    steps = PATIENCE if _has_learned(rows) else WINDOW
    recent = rows[-steps:]
    share = _share(recent, metric_names.FILTERED_GROUPS, metric_names.GROUPS)
    if len(recent) < steps or share <= 0.5:
        return None
    correct = _mean(recent, metric_names.CORRECT_RATE)
    advice = (
        "Set data_loader.prompt_sampler=put_off to sample solved prompts seldom, or data_loader.retire_pass_rate=1 to "
        "stop sampling them, or use harder --data."
        if correct >= 0.5
        else "Raise data_loader.samples_per_prompt, use easier --data, or try the verifier with `olmo-rl score`."
    )
    return (
        f"{share:.0%} of the groups of the last {steps} steps were filtered because their rewards were all equal "
        f"({correct:.0%} of completions are correct). {advice}"
    )


def disagreement(rows: Rows, setup: Setup) -> str | None:
    """With the same weights, the gap should be rounding. Stale weights widen it by design, so those get more room."""
    recent = rows[-WINDOW:]
    on_policy = _values([row for row in recent if row.get(metric_names.STALENESS_MAX) == 0], metric_names.LOGPROB_GAP)
    if on_policy and (gap := median(on_policy)) > 0.1:  # bfloat16 alone gives the quickstart 0.03.
        advice = (
            "Set data_loader.top_p=1."
            if setup.top_p < 1
            else "Try data_loader.engine.precision=float32; data_loader.engine.verify_weights=true checks the weights."
        )
        return f"The sampler and the learner disagree: on the same weights, log-probs differ by {gap:.2g}. {advice}"
    if len(recent) == WINDOW and (share := median(_values(recent, metric_names.RHO_LIMITED_SHARE) or [0])) > 0.2:
        return (
            f"The sampler and the learner disagree: {share:.0%} of tokens have a probability ratio outside its limits. "
            "Lower train_module.optim.lr, or --max-staleness (in a new --save-folder)."
        )
    return None


def entropy_collapse(rows: Rows, setup: Setup) -> str | None:
    """Low entropy is a fault only while there is something left to learn, and the reward has stopped rising."""
    first, now = _mean(rows[:3], metric_names.ENTROPY), _mean(rows[-WINDOW:], metric_names.ENTROPY, 1.0)
    steps = PATIENCE if _has_learned(rows) else 2 * WINDOW
    if len(rows) < steps or now >= min(0.1, first / 5) or _mean(rows[-WINDOW:], metric_names.CORRECT_RATE) > 0.9:
        return None
    if _rise(rows[-steps:], metric_names.REWARD) > 0.02 * abs(setup.reward_scale):
        return None
    return (
        f"Entropy has collapsed from {first:.2f} to {now:.3f} and the reward has stopped rising: the policy no longer "
        "explores. Lower train_module.optim.lr, or raise train_module.loss.clip_high or train_module.loss.kl_weight."
    )


def verifier_timeouts(rows: Rows, setup: Setup) -> str | None:
    recent = rows[-WINDOW:]
    share = _share(recent, metric_names.VERIFIER_TIMEOUTS, metric_names.EPISODES)
    if share <= 0.02 or sum(_values(recent, metric_names.VERIFIER_TIMEOUTS)) < 5:
        return None
    return (
        f"Verifiers timed out on {share:.0%} of recent completions, which then get no score. Raise "
        "data_loader.rewards.timeout, or lower data_loader.rewards.workers if the machine is short of cores."
    )


def full_cache(rows: Rows, setup: Setup) -> str | None:
    recent = rows[-WINDOW:]
    preemptions = sum(_values(recent, metric_names.ENGINE_PREEMPTIONS))
    episodes = sum(_values(recent, metric_names.EPISODES))
    more_room = "raise data_loader.engine.gpu_memory, data_loader.engine.count or data_loader.engine.tensor_parallel"
    # Not left for a whole window: on a cluster, ten such steps are hours.
    if preemptions >= max(5, 0.1 * episodes):
        return (
            f"The engines' KV cache is too small: {preemptions:.0f} samples lost their place and were computed again, "
            f"in steps that sampled {episodes:.0f}. Lower data_loader.engine.max_sequences, or {more_room}."
        )
    use = _mean(recent, metric_names.ENGINE_CACHE_USE)
    if len(recent) == WINDOW and use > 0.95:
        return (
            f"An engine's KV cache was {use:.0%} full in the last {WINDOW} steps, so samples wait for room, and longer "
            f"ones will be computed twice. For more room, {more_room}."
        )
    return None


def full_gpu(rows: Rows, setup: Setup) -> str | None:
    recent = rows[-WINDOW:]
    share = max(_values(recent, metric_names.GPU_PEAK_SHARE), default=0)
    retried_steps = sum(retries > 0 for retries in _values(recent, metric_names.GPU_ALLOCATION_RETRIES))
    if share <= 0.92 and retried_steps < 3:
        return None
    return (
        f"A learner's GPU is nearly out of memory: tensors took {share:.0%} of it, and {retried_steps} recent steps "
        "had to empty the allocator's cache. Lower train_module.pack_tokens, or set train_module.ac_config.mode=full."
    )


def low_mfu(rows: Rows, setup: Setup) -> str | None:
    recent = rows[1:][-WINDOW:]  # The first step may compile.
    values = _values(recent, metric_names.MFU)
    # A learner that mostly waits for engines gains little by being faster.
    if (
        len(values) < WINDOW
        or median(values) >= 0.15
        or _share(recent, metric_names.TIME_WAITING, metric_names.TIME_TOTAL) > 0.5
    ):
        return None
    advice = "Set train_module.compile_model=true, and see in train.log which train_module.attention was chosen."
    if max(_values(recent, metric_names.GPU_PEAK_SHARE), default=1) < 0.6:
        advice = f"Memory is to spare: raise train_module.pack_tokens, or remove train_module.ac_config. {advice}"
    return f"The learners use {median(values):.0%} of their GPUs' arithmetic (MFU). {advice}"


def idling(rows: Rows, setup: Setup) -> str | None:
    recent = rows[1:][-WINDOW:]  # The first step waits for a whole batch, however the work is split.
    if len(recent) < WINDOW or setup.takes_turns or not _mean(recent, metric_names.TIME_TOTAL):
        return None
    waiting = min(1.0, _share(recent, metric_names.TIME_WAITING, metric_names.TIME_TOTAL))
    generating = min(1.0, _share(recent, metric_names.TIME_GENERATION, metric_names.TIME_TOTAL))
    scoring = min(1.0, _share(recent, metric_names.TIME_SCORING, metric_names.TIME_TOTAL))
    if waiting <= 0.5 and generating >= 0.5:
        return None
    who, idle = ("The learner sat", waiting) if waiting > 1 - generating else ("The engines sat", 1 - generating)
    if waiting > 0.5 and scoring > generating and generating < 0.5:
        advice = "Scoring is the slow part: raise data_loader.rewards.workers."
    elif setup.max_staleness == 0:
        advice = "At --max-staleness 0 they wait for each other: raise it, or set data_loader.engine.take_turns=true."
    else:
        advice = _better_split(setup, 1 - waiting, generating)
    return f"{who} idle for {idle:.0%} of the last {WINDOW} steps. {advice}"


def _better_split(setup: Setup, learner_busy: float, engines_busy: float) -> str:
    """The split of the same devices whose slower side is fastest, if work divides evenly."""
    devices = setup.learners + setup.engines * setup.devices_per_engine

    def step_time(engines: int) -> float:
        learners = devices - engines * setup.devices_per_engine
        return max(learner_busy * setup.learners / learners, engines_busy * setup.engines / engines)

    most_engines = (devices - 1) // setup.devices_per_engine  # One device is a learner's.
    engines = min(range(1, most_engines + 1), key=step_time)
    learners = devices - engines * setup.devices_per_engine
    if engines != setup.engines:
        return (
            f"On the same {devices} devices, try {learners} for learners (now {setup.learners}) and "
            f"data_loader.engine.count={engines} (now {setup.engines})."
        )
    if learner_busy < engines_busy:
        return "Raise data_loader.engine.count, or --max-staleness if a few long completions hold up each batch."
    return "Add learners (torchrun's --nproc-per-node), or set data_loader.engine.take_turns=true to share a device."


Check = Callable[[Rows, Setup], str | None]
CHECKS: tuple[Check, ...] = (
    truncation,
    filtering,
    disagreement,
    entropy_collapse,
    verifier_timeouts,
    full_cache,
    full_gpu,
    low_mfu,
    idling,
)


def _has_learned(rows: Rows) -> bool:
    """Such a run filters more groups and has less entropy as a matter of course, so it is given more time."""
    return _mean(rows[-5:], metric_names.CORRECT_RATE) - _mean(rows[:2], metric_names.CORRECT_RATE) > 0.1


def _values(rows: Rows, name: str) -> list[float]:
    return [value for row in rows if (value := row.get(name)) is not None and math.isfinite(value)]


def _mean(rows: Rows, name: str, default: float = 0.0) -> float:
    return fmean(_values(rows, name) or [default])


def _share(rows: Rows, part: str, whole: str) -> float:
    return sum(_values(rows, part)) / (sum(_values(rows, whole)) or 1)


def _rise(rows: Rows, name: str) -> float:
    """From the first half of the rows to the second."""
    return _mean(rows[len(rows) // 2 :], name) - _mean(rows[: len(rows) // 2], name)


@dataclass
class DiagnosticsCallback(Callback):
    """Logs each check's warning once, on rank 0. It needs a `RolloutDataLoader`.

    trainer.add_callback("diagnostics", DiagnosticsCallback())
    """

    def pre_train(self) -> None:
        self._checks: list[Check] = []
        self._rows: list[Mapping[str, float | None]] = []
        loader = self.trainer.data_loader
        if isinstance(loader, RolloutDataLoader) and loader.service is not None:
            self._checks = list(CHECKS)
            if loader.config.max_turn_tokens is not None:
                self._checks.remove(truncation)  # A reply that is cut there is answered like any other.
            self._rows += read_metrics(RunFolder(self.trainer.save_folder).metrics)
            self._setup = Setup(
                max_tokens=loader.config.max_tokens,
                max_staleness=loader.config.max_staleness,
                reward_scale=loader.config.rewards.scale,
                top_p=loader.config.top_p,
                takes_turns=loader.service.engines.takes_turns,
                learners=loader.module.control.size,
                engines=loader.config.engine.count,
                devices_per_engine=loader.config.engine.tensor_parallel,
            )

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if metric_names.REWARD not in metrics or not self._checks:
            return
        self._rows.append(dict(metrics))
        del self._rows[3:-PATIENCE]  # No check reads the steps between the first few and the last.
        for check in self._checks[:]:
            if warning := check(self._rows, self._setup):
                self._checks.remove(check)
                log.warning(warning)
