"""A rehearsal: every check that can be made of a launch on a machine with no GPU, network or token."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from olmo_rl.distributed.buckets import BUCKET_ELEMENTS
from olmo_rl.errors import UsageError
from olmo_rl.launch.checks import Check, offline_checks
from olmo_rl.launch.layout import Layout, plan_layout, shard_count
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.largest_pack import MEMORY_ADVICE, PackSize
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.rehearsal._upstream import NEEDS_REAL_TENSORS
from olmo_rl.rehearsal.engine_room import ENGINE_OVERHEAD, GIB, EngineRoom, engine_room
from olmo_rl.rehearsal.shapes import UnknownSizes, offline_hf_config
from olmo_rl.rehearsal.step import OtherModel, Step, StepMemory, measure
from olmo_rl.run.config import BaseRunConfig, RunConfig
from olmo_rl.run.reward_config import RewardModelRunConfig
from olmo_rl.run.sft_config import SftRunConfig

LEARNER_OVERHEAD = 3 * GIB
"""An allowance for what fake tensors cannot show: the CUDA context, NCCL, workspaces and the allocator's gaps."""
COMMUNICATOR = GIB / 4
"""An allowance for each NCCL communicator that the first learner keeps to an engine."""
_BUCKETS_IN_FLIGHT = 3


@dataclass
class Rehearsal:
    """What a rehearsal found.

    >>> rehearsal = rehearse(load_recipe("one-gpu"))
    >>> rehearsal.ok, rehearsal.learner_peak_gib < 80
    (True, True)
    """

    checks: list[Check]
    learner: StepMemory | None = None
    engine: EngineRoom | None = None
    allowances: dict[str, float] = field(default_factory=dict)
    """Bytes that the first learner's GPU must have besides its measured peak."""

    @property
    def ok(self) -> bool:
        """A check that could not be made does not count against it."""
        return all(check.status != "failed" for check in self.checks)

    @property
    def learner_peak_gib(self) -> float | None:
        return None if self.learner is None else _gib(self.learner.peak)

    def lines(self) -> list[str]:
        return [f"{check.status:>13}  {check.name}: {check.detail}" for check in self.checks]

    def to_json(self) -> dict[str, Any]:
        report: dict[str, Any] = {"ok": self.ok, "learner_peak_gib": self.learner_peak_gib}
        if self.learner is not None:
            report["learner_gib"] = {name: _gib(size) for name, size in self.learner._asdict().items()}
            report["allowances_gib"] = {name: _gib(size) for name, size in self.allowances.items()}
        if self.engine is not None:
            report["engine"] = {
                "weights_gib": _gib(self.engine.weights),
                "cache_gib": _gib(self.engine.cache),
                "longest_sequence_tokens": self.engine.longest,
                "longest_sequences_that_fit": self.engine.longest_sequences,
                "sequences_in_flight": self.engine.in_flight,
                "tokens_each_that_fit": self.engine.tokens_each,
            }
        return report | {"checks": [check._asdict() for check in self.checks]}


def rehearse(config: BaseRunConfig, recipe: Path | None = None, *, quick: bool = False) -> Rehearsal:
    """The config need not have been validated. `recipe` is the file that it came from, if any.

    `quick` finds a deep model's peak from a few of its layers.
    """
    rehearsal = Rehearsal(offline_checks(config, recipe))
    if any(check.status == "failed" for check in rehearsal.checks if check.name in ("settings", "layout")):
        rehearsal.checks.append(Check("memory", "not checkable", "It depends on what failed above."))
    elif config.launch.gpus == 0:
        rehearsal.checks.append(Check("memory", "not checkable", "The job uses no GPU."))
    else:
        try:
            _check_memory(config, plan_layout(config), rehearsal, quick)
        except UsageError as error:
            rehearsal.checks.append(Check("model", "failed", str(error)))
        except NEEDS_REAL_TENSORS as error:
            detail = f"The step uses {error.func}, which does not run on fake tensors."
            rehearsal.checks.append(Check("memory", "not checkable", detail))
        except Exception as error:  # It must not keep `launch` from submitting: the fault may be the rehearsal's own.
            cause = " ".join(str(error).strip().splitlines()[:2])
            rehearsal.checks.append(Check("training step", "failed", f"It raised {type(error).__name__}: {cause}"))
    return rehearsal


def _check_memory(config: BaseRunConfig, layout: Layout, rehearsal: Rehearsal, quick: bool) -> None:
    try:
        hf_config = offline_hf_config(config.model)
        step = _step(config, layout, hf_config)
    except UnknownSizes as error:
        rehearsal.checks.append(Check("memory", "not checkable", str(error)))
        return
    if architecture_of(hf_config).experts and step.learner.dtype(on_gpu=True) != torch.bfloat16:
        detail = "On fake tensors, PyTorch multiplies experts only in bfloat16."
        rehearsal.checks.append(Check("memory", "not checkable", detail))
        return
    rehearsal.learner = measure(step, quick=quick)
    rehearsal.allowances["overhead"] = LEARNER_OVERHEAD
    if isinstance(config, RunConfig):
        engine, shares_gpu = config.data_loader.engine, layout.engine_gpus == 0
        room = engine_room(config, architecture_of(hf_config), shares_gpu=shares_gpu)
        rehearsal.engine = room
        if not engine.in_process:
            buckets = _BUCKETS_IN_FLIGHT * BUCKET_ELEMENTS * (4 if engine.precision == "float32" else 2)
            rehearsal.allowances["sending weights"] = buckets + COMMUNICATOR * engine.count
        if shares_gpu:
            # vLLM sleeps while the learner trains, but the learner's cached blocks stay when it wakes.
            rehearsal.allowances["engine"] = room.allowed if engine.kind == "vllm" else room.weights + room.sequence
    rehearsal.checks.append(_learner_check(config, rehearsal.learner, rehearsal.allowances))
    if rehearsal.engine is not None:
        rehearsal.checks.append(_engine_check(rehearsal.engine))


def _step(config: BaseRunConfig, layout: Layout, hf_config: Any) -> Step:
    learner: LearnerConfig = config.train_module
    world_size = sum(layout.learners)
    if learner.dp_config is not None and learner.dp_config.name == "hsdp":
        # By default there is one replica a node, and this machine is not those nodes.
        replicas = world_size // shard_count(learner, layout.learners)
        learner = learner.replace(dp_config=learner.dp_config.replace(num_replicas=replicas, shard_degree=None))
    if not isinstance(config, RunConfig):
        is_reward_model = isinstance(config, RewardModelRunConfig)
        return Step(learner, config.model, hf_config, world_size, _largest_pack(config), scalar_head=is_reward_model)
    module, others = config.train_module, []
    if module.loss.kl_weight and config.model.lora is None:
        others.append(OtherModel(hf_config, frozen=module.reference.update_every is None))
    if module.teacher.name:
        others.append(OtherModel(offline_hf_config(ModelConfig(module.teacher.name)), frozen=True))
    return Step(learner, config.model, hf_config, world_size, _largest_pack(config), others=tuple(others))


def _largest_pack(config: BaseRunConfig) -> PackSize:
    if isinstance(config, RunConfig):
        return PackSize.largest(config.train_module, config.dataset.max_prompt_tokens + config.data_loader.max_tokens)
    longest = config.dataset.max_tokens if isinstance(config, RewardModelRunConfig | SftRunConfig) else 0
    return PackSize.largest(config.train_module, longest)


def _learner_check(config: BaseRunConfig, memory: StepMemory, allowances: dict[str, float]) -> Check:
    total = memory.peak + sum(allowances.values())
    besides = ", ".join(f"{name} {size / GIB:.1f}" for name, size in allowances.items())
    detail = (
        f"A pack of {_largest_pack(config).rows:,} tokens peaks at {memory.peak / GIB:.1f} GiB. With allowances "
        f"({besides}), that is {total / GIB:.1f} of {config.launch.gpu_gib:g}."
    )
    if total <= config.launch.gpu_gib * GIB:
        return Check("learner memory", "passed", detail)
    return Check("learner memory", "failed", f"{detail} {MEMORY_ADVICE} For larger GPUs, set launch.gpu_gib.")


def _engine_check(room: EngineRoom) -> Check:
    detail = (
        f"Of {room.allowed / GIB:.1f} GiB, weights take {room.weights / GIB:.1f} and an allowance "
        f"{ENGINE_OVERHEAD / GIB:.1f}. The rest holds {room.longest_sequences:,} sequences of {room.longest:,} tokens."
    )
    if room.longest_sequences == 0:
        advice = "Raise data_loader.engine.tensor_parallel or gpu_memory, or lower data_loader.max_tokens."
        return Check("engine cache", "failed", f"{detail} {advice}")
    detail += f" Up to {room.in_flight} are in flight on each engine"
    if room.tokens_each == room.longest:
        return Check("engine cache", "passed", f"{detail}, and all fit.")
    detail += (
        f", and fit while they average {room.tokens_each:,} tokens. Beyond that, some are pre-empted and computed "
        "again: raise data_loader.engine.count, or lower its max_sequences."
    )
    return Check("engine cache", "passed", detail)


def _gib(size: float) -> float:
    return round(size / GIB, 3)
