"""From the engines' settings to a pool, on the machine that runs it."""

import importlib.metadata
import logging
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch

from olmo_rl.distributed.driver import check_driver
from olmo_rl.engines.layout import embedded_pool, remote_pool
from olmo_rl.engines.pool import EnginePool
from olmo_rl.engines.settings import EngineSettings
from olmo_rl.errors import UsageError, require_extra

if TYPE_CHECKING:
    from transformers import PretrainedConfig

log = logging.getLogger(__name__)


@dataclass
class EngineConfig(EngineSettings):
    """The engines that sample from the policy. One torch engine runs in the learner's process; all others apart.

    config.data_loader.engine = EngineConfig(kind="vllm", count=4)  # On the four GPUs after the learners'.
    """

    def check_installed(self) -> None:
        """Apart from `validate`, since a laptop that only submits the run needs neither package."""
        if self.kind == "vllm":
            require_extra("vllm", "vllm", "engine.kind=vllm")
            if not _vllm_finds_a_device():
                check_driver()
                if not self.cluster_address:
                    raise UsageError(
                        "engine.kind=vllm needs a GPU, and PyTorch finds none here. "
                        "Set engine.kind=torch, or install vLLM's build for CPUs."
                    )
        if self.uses_ray:
            require_extra("ray", "ray", "engine.ray")

    def for_every_gpu(self) -> Self:
        """A copy with as many engines as this machine's GPUs hold. It suits work that has no learner."""
        if self.cluster_address or not torch.cuda.is_available():
            return self
        return replace(self, count=max(1, torch.cuda.device_count() // self.tensor_parallel))

    def build(
        self, hf_config: "PretrainedConfig", tokenizer_folder: Path, *, max_length: int, learners: int | None = None
    ) -> EnginePool:
        """Cheap: the work is in `await pool.start()`. `max_length` bounds prompt and completion together.

        This machine's first GPUs are left to its `learners`, by default as many as torchrun started, or one.
        """
        self.validate()
        self.check_installed()
        try:
            check_driver()
        except UsageError as error:  # Not refused: a laptop with a small GPU may well have PyTorch for CPUs.
            log.warning("%s Until then, this runs on the CPU. CUDA_VISIBLE_DEVICES= says that you mean it to.", error)
        if self.in_process:
            return embedded_pool(self, hf_config, Path(tokenizer_folder), max_length)
        if learners is None:
            learners = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return remote_pool(self, hf_config, Path(tokenizer_folder), max_length, learners)


def _vllm_finds_a_device() -> bool:
    """vLLM's own rule for falling back to the CPU. Importing it to ask would take seconds."""
    if torch.cuda.is_available() or sys.platform == "darwin" or os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        return True
    return "cpu" in importlib.metadata.version("vllm")
