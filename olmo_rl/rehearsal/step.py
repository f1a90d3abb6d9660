"""One rank's training step at its real size, on fake tensors and a fake process group."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from olmo_rl.errors import UsageError
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.largest_pack import PackSize, run_largest_pack
from olmo_rl.learner.optimizer import build_optimizer, optimizer_state
from olmo_rl.learner.parallel import Ranks
from olmo_rl.learner.sharded import ShardedModel
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.families.base import FULL
from olmo_rl.rehearsal._upstream import FakeStore, compiler_settings_restored, forget_compiled_code
from olmo_rl.rehearsal.tracker import CountingFakeMode

MOST_ROWS = 2**18
"""A pack's indices are real, so a longer one is measured at this length, and its share of the peak is scaled up."""
_MEMORY_SETTINGS = ("precision", "attention", "deterministic", "compile_model")
_LAYOUT_SETTINGS = ("dp_config", "tp_config", "cp_config", "ac_config")


class OtherModel(NamedTuple):
    """A reference or a teacher. Its passes keep nothing, so only its weights count."""

    hf_config: Any
    frozen: bool


@dataclass(frozen=True)
class Step:
    """All that a step's memory depends on."""

    learner: LearnerConfig
    model: ModelConfig
    hf_config: Any
    world_size: int
    pack: PackSize
    scalar_head: bool = False
    others: tuple[OtherModel, ...] = ()

    def key(self) -> str:
        """Equal for two steps that differ only in names, rates and the like."""
        settings = [getattr(self.learner, name) for name in (*_MEMORY_SETTINGS, *_LAYOUT_SETTINGS)]
        model_settings = {name: value for name, value in vars(self.model).items() if name not in ("name", "revision")}
        model = (self.hf_config.to_json_string(), model_settings, self.scalar_head)
        return repr((settings, type(self.learner.optim), model, self.world_size, self.pack, self.others))


class StepMemory(NamedTuple):
    """Bytes of tensors on one learner's GPU. Kernels' workspaces and the allocator's gaps are not among them."""

    weights: int
    """A reference's and a teacher's too."""
    optimizer: int
    gradients: int
    activations: int
    """The rest of the peak: also the gathered weights and the logits of a pass."""

    @property
    def peak(self) -> int:
        return self.weights + self.optimizer + self.gradients + self.activations


_measured: dict[tuple[str, bool], StepMemory] = {}


def measure(step: Step, *, quick: bool = False) -> StepMemory:
    """Runs the step as rank 0, unless this process has run its like.

    `quick` runs two shallow models of the same width instead, and carries their difference on to the real depth.
    """
    if step.pack.rows > MOST_ROWS:
        shorter = PackSize(MOST_ROWS, step.pack.keys * MOST_ROWS // step.pack.rows)
        memory = measure(dataclasses.replace(step, pack=shorter), quick=quick)
        return memory._replace(activations=memory.activations * step.pack.rows // MOST_ROWS)
    key = (step.key(), quick)
    if key not in _measured:
        with _fake_job(step.learner, step.world_size) as (ranks, mode):
            _measured[key] = _extrapolate(step, ranks, mode) if quick else _run(step, ranks, mode)
    return _measured[key]


@contextlib.contextmanager
def _fake_job(learner: LearnerConfig, world_size: int) -> Iterator[tuple[Ranks, CountingFakeMode]]:
    if dist.is_initialized():
        raise UsageError("A rehearsal makes a process group of its own. Run it in one process, outside torchrun.")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        with compiler_settings_restored():
            yield Ranks(learner, rehearsal=True), CountingFakeMode()
    finally:
        dist.destroy_process_group()
        if learner.compile_model:
            forget_compiled_code()


def _extrapolate(step: Step, ranks: Ranks, mode: CountingFakeMode) -> StepMemory:
    checkpointing, depth = step.learner.ac_config, step.hf_config.num_hidden_layers
    period = (checkpointing.block_interval or 1) if checkpointing else 1
    # From this depth on, FSDP has as many blocks gathered as it ever will.
    shallow = period * (3 + ranks.dp.prefetch_factor)
    if depth <= 2 * shallow + period or any(other.hf_config != step.hf_config for other in step.others):
        return _run(step, ranks, mode)
    first = _run(_with_depth(step, shallow), ranks, mode)
    second = _run(_with_depth(step, shallow + period), ranks, mode)
    return StepMemory(*(a + (b - a) * (depth - shallow) // period for a, b in zip(first, second, strict=True)))


def _with_depth(step: Step, depth: int) -> Step:
    """A window changes no tensor's size on the flash path, so one kind of layer, compiled once, serves for all."""
    hf_config = copy.deepcopy(step.hf_config)
    hf_config.num_hidden_layers, hf_config.layer_types = depth, [FULL] * depth
    others = tuple(other._replace(hf_config=hf_config) for other in step.others)
    return dataclasses.replace(step, hf_config=hf_config, others=others)


def _run(step: Step, ranks: Ranks, mode: CountingFakeMode) -> StepMemory:
    mode.restart()
    with mode.counting():
        models = [ShardedModel(step.model, ranks, scalar_head=step.scalar_head, shapes=step.hf_config)]
        for other in step.others:
            models.append(
                ShardedModel(ModelConfig(step.model.name), ranks, frozen=other.frozen, shapes=other.hf_config)
            )
        policy = models[0]
        weights = mode.alive  # The peak so far does not count: unlike a real model, this one began whole.

        optim = build_optimizer(step.learner.optim, policy.module)
        optimizer_state(optim, policy.trained)
        optimizer = mode.alive - weights
        gradients = [torch.zeros_like(parameter) for parameter in policy.trained.values()]
        gradient_bytes = mode.alive - weights - optimizer
        del gradients

        mode.peak = mode.alive
        run_largest_pack(policy, optim, step.pack)
    return StepMemory(weights, optimizer, gradient_bytes, mode.peak - weights - optimizer - gradient_bytes)
