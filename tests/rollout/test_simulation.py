"""The real service, ledger, recorder and engine pool, saved, stopped and killed at random moments.

A schedule depends on its seed alone. To run one again: `Schedule(seed, folder).run()`.
"""

import dataclasses
import logging
import random
from collections import Counter

import pytest

from olmo_rl import ModelConfig, RolloutConfig, RolloutService, RunError
from olmo_rl.engines.pool import EnginePool
from olmo_rl.rollout import service as service_module
from olmo_rl.rollout.group import GroupRollout
from olmo_rl.rollout.ledger import Ledger
from olmo_rl.rollout.recorder import EpisodeRecorder
from olmo_rl.store.rollouts import SavedLedger, read_groups, write_groups
from olmo_rl.types import ENV_FAULT
from tests.rollout import simulated_world as simulated

STEPS = 3
ENVS = [None, f"{simulated.__name__}:Counter", f"{simulated.__name__}:SavingCounter"]


class Signal(Exception):
    pass


class Kill(Exception):
    pass


class UncheckedConfig(RolloutConfig):
    """There are no verifiers or engines to check, and checking would take most of a schedule's time."""

    def check(self, dataset):
        pass

    def reward_fingerprint(self):
        return self.rewards


class SimulatedService(RolloutService):
    def __init__(self, schedule, **options):
        self.schedule = schedule
        super().__init__(schedule.config, schedule.dataset, ModelConfig("tiny"), steps=STEPS, **options)

    def _build_workers(self, model, max_length, learners):
        world, pool = self.schedule.world, self.schedule.pool_options
        factories = [lambda: simulated.Engine(world)] * self.schedule.engines
        engines = EnginePool(factories, stall_seconds=5, publisher=simulated.Publisher(), **pool)
        return engines, simulated.Scorer(world), simulated.SlowEnvironments(self.config, world)

    def _build_loop(self):
        self.clock = simulated.VirtualLoop()
        return self.clock


class Schedule:
    def __init__(self, seed, folder):
        self.random = choose = random.Random(seed)
        self.world = simulated.World(choose)
        self.dataset = simulated.Dataset(choose.randint(1, 6), simulated.Renderer(is_forgetful=choose.random() < 0.3))
        self.config = UncheckedConfig(
            prompts_per_step=choose.randint(1, 2),
            samples_per_prompt=2,
            max_tokens=choose.choice([3, 12]),
            max_staleness=choose.randint(0, 2),
            active_sampling=choose.random() < 0.7,
            max_useless_groups=1000,
            idle_seconds=40,
            rewards="the first",
            env=choose.choice(ENVS),
            max_turns=3,
        )
        self.engines = choose.randint(1, 2)
        self.pool_options = {
            "takes_turns": choose.random() < 0.3,
            "deterministic": choose.random() < 0.3,
            "max_restarts": choose.choice([0, 100]),
        }
        # Going through Parquet is slow, so most schedules keep their snapshots in memory.
        self.file = folder / "ledger.parquet" if seed % 16 == 0 else None
        self.batches = []
        self.saved = None
        self.events = Counter()

    def run(self):
        while len(self.batches) < STEPS:
            self.events["lives"] += 1
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(service_module, "write_groups", self._store)
                patch.setattr(service_module, "read_groups", lambda path, kind: self.saved)
                patch.setattr(service_module, "stop_tokens", lambda name: ())
                patch.setattr(service_module, "release_cpu_threads", lambda: None)
                self._live()
        for batch in self.batches:
            self._check_batch(batch)
        return self.events

    def _live(self):
        """From a start or a restart to the next end."""
        if self.random.random() < 0.2:
            self.config.rewards = f"changed in life {self.events['lives']}"
        service = self.service = SimulatedService(self, resume_from=self.saved and "saved", on_wait=self._on_wait)
        try:
            try:
                self._train(service)
            except Signal:
                self.events["signals"] += 1
            except RunError as error:
                assert "max_restarts" in str(error), f"hang, or another failure: {error}"
                self.events["engines given up"] += 1
            service.pause()
            service.clock.sleep(self.random.choice([0, 0.1, 1]))
            self._save(is_paused=True)
        except Kill:
            self.events["kills"] += 1
            del self.batches[self.saved.state["version"] if self.saved else 0 :]
        finally:
            self.events["engine restarts"] += service.engines.restarts
            service.close()
        self.world.alive = set(self._stored_tokens())

    def _train(self, service):
        service.start()
        service.publish("weights")
        while service.version < STEPS:
            self.batches.append(service.next_batch())
            service.clock.sleep(self.random.choice([0, 0.2, 1]))
            service.publish("weights")
            if self.random.random() < 0.4:
                self._save(is_paused=False)

    def _on_wait(self, needs_weights):
        if needs_weights:
            self.service.publish("weights")
        if self.service.clock.now > 10:
            return  # A restart would hide a hang.
        chance = self.random.random() * self.events["lives"]  # Rarer with each life, so that the run ends.
        if chance < 0.12:
            raise Signal
        if chance < 0.16:
            raise Kill

    def _store(self, path, saved):
        if self.file is not None:
            write_groups(self.file, saved)
            saved = read_groups(self.file, SavedLedger)
        self.saved = saved

    def _save(self, is_paused):
        drawn_before = set(self.world.alive)
        self.service.snapshot("saved")
        stored = self._stored_tokens()
        assert len(stored) == len(set(stored)), "a token is stored twice"
        assert set(stored) <= self.world.alive, "a token from before a kill came back"
        if not self.service.coordinator.rules.waves:  # A wave is drawn again whole, to give the same bits.
            assert (self.world.alive if is_paused else drawn_before) <= set(stored), "a token is lost"
        assert sorted(group.id for group in self._groups()) == list(range(self.saved.state["admitted"]))
        for group in self.saved.running:
            self.events["episodes saved between turns"] += sum(bool(episode.turns) for episode in group.episodes)

    def _groups(self):
        groups = [group for batch in self.batches for group in batch.trained + batch.filtered + batch.failed]
        if self.saved is not None:
            groups += self.saved.running + self.saved.finished + self.saved.filtered + self.saved.failed
        return groups

    def _stored_tokens(self):
        episodes = [episode for group in self._groups() for episode in group.episodes]
        return [int(serial) for episode in episodes for serial in episode.completion.logprobs]

    def _check_batch(self, batch):
        assert len(batch.trained) == self.config.prompts_per_step
        for group in batch.trained:
            for episode in group.episodes:
                staleness = {batch.step - 1 - version for version in episode.completion.versions}
                assert staleness <= set(range(self.config.max_staleness + 1)), "the staleness bound is breached"
                self._check_episode(group.prompt, episode)

    def _check_episode(self, prompt, episode):
        """The learner will read each token in the very context in which it was drawn."""
        serials = iter(episode.completion.logprobs)
        for sequence in episode.sequences(prompt.tokens):
            assert len(sequence.tokens) <= len(prompt.tokens) + self.config.max_tokens
            for start, end in sequence.spans:
                for place in range(start, end):
                    read = self.world.contexts[int(next(serials))]
                    assert read == sequence.tokens[: place + 1], "a token is out of its context"
        assert next(serials, None) is None and episode.completion.finish
        if self.config.env and episode.transcript[-1]["role"] != ENV_FAULT:
            turns = len(episode.turns)
            assert episode.parts["env"] == turns * (turns + 1) / 2, "the environment lost its state"
            assert episode.reward == episode.parts["env"] + episode.verifier_reward


def run_schedules(seeds, folder):
    events = Counter()
    logging.disable(logging.WARNING)
    try:
        for seed in seeds:
            try:
                events += Schedule(seed, folder).run()
            except Exception as error:
                raise AssertionError(f"The schedule of seed {seed} failed: {error}") from error
    finally:
        logging.disable(logging.NOTSET)
    return events


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=[pytest.mark.full, pytest.mark.timeout(1800)])])
def test_no_schedule_hangs_loses_a_token_or_breaches_the_bound(tmp_path, count):
    events = run_schedules(range(count), tmp_path)
    print(dict(events))
    for kind in ("signals", "kills", "engine restarts", "engines given up", "episodes saved between turns"):
        assert events[kind] > count / 50


def forget_the_environments_state(episode):
    return lambda self: dataclasses.replace(episode(self), env_state="0" if self.env_state else None)


@pytest.mark.parametrize(
    "owner, name, planted, finding",
    [
        (GroupRollout, "note_partials", lambda self, partials: None, "a token is lost"),
        (Ledger, "ready", lambda self: not self.is_training and self.finished >= self.batch_size, "staleness bound"),
        (EnginePool, "needs_weights", False, "hang"),
        (EpisodeRecorder, "episode", forget_the_environments_state(EpisodeRecorder.episode), "lost its state"),
    ],
    ids=["a save ignores the engines", "a batch ignores deadlines", "a new engine gets no weights", "state is dropped"],
)
def test_the_simulation_catches_a_planted_fault(tmp_path, monkeypatch, owner, name, planted, finding):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(AssertionError, match=rf"seed \d+ failed: .*{finding}"):
        # It stops at the first finding. Under one schedule in a hundred meets the rarest of these faults.
        run_schedules(range(2000), tmp_path)
