"""What `olmo-rl serve` serves, where, and within which limits."""

import dataclasses
import math
from dataclasses import dataclass, field

from olmo_core.config import Config

from olmo_rl.engines.config import EngineConfig
from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_at_most, check_field_types
from olmo_rl.learner.settings import LearnerSettings
from olmo_rl.nn.config import ModelConfig

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_CHOSEN_BY_CLIENTS = ("optim", "max_grad_norm", "witness")


@dataclass
class Limits(Config):
    """What goes past one of these is refused at once, unless its description says otherwise."""

    sessions: int = 256
    """Service clients that are alive at once."""
    models: int = 16
    """Training clients that are alive at once. Each takes 16 bytes for a parameter of its adapter, on every rank."""
    lora_rank: int = 128
    """The largest rank of an adapter."""
    context: int | None = None
    """Tokens in a datum, or in a prompt with its sample. By default, what the model and the engine's cache can take."""
    request_mib: int = 64
    """One forward or backward call, with its sparse tensors made dense. The SDK cuts a batch into calls of 5 MB."""
    queued_calls: int = 1024
    """Calls of one training client that wait for their turn."""
    queued_mib: int = 1024
    """Their size together."""
    samples: int = 1024
    """`num_samples` of one request."""
    queued_samples: int = 16384
    """Samples under way, of all clients. Past it, the SDK is told to wait and ask again."""
    top_logprobs: int = 128
    """The k of top-k log-probs."""
    adapters: int = 8
    """Adapters that are sampled from at once. Requests for another one wait."""
    scratch_gib: float = 20.0
    """Disk for unnamed samplers and for what `stable_reinforce` records. Past it, those unused longest are deleted."""
    silence_seconds: float = 300.0
    """A client that is silent for this long is taken for dead, and all but its checkpoints is freed."""
    gap_seconds: float = 120.0
    """Calls that wait this long for an earlier call to arrive fail."""

    def validate(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"limits.{name} must be above 0, not {value}.")
        if self.context == 1:
            raise UsageError("limits.context must be at least 2, for a prompt and its sample.")
        check_at_most(self, "limits.", lora_rank=_VLLM_RANKS[-1])


@dataclass
class ServeConfig(Config):
    model: ModelConfig
    save_folder: str = "runs/serve"
    host: str = "127.0.0.1"
    port: int = 8000
    learner: LearnerSettings = field(default_factory=LearnerSettings)
    engine: EngineConfig = field(default_factory=EngineConfig)
    limits: Limits = field(default_factory=Limits)
    watchdog_seconds: float = 3600.0
    """The server ends if the learner takes this long over one call."""

    def validate(self) -> None:
        check_field_types(self)
        for section in (self.model, self.learner, self.engine, self.limits):
            section.validate()
        if not 0 <= self.port < 2**16:
            raise UsageError(f"--port must be from 0 to 65535, not {self.port}.")
        if not self.host.strip():
            raise UsageError("--host is empty. Give an address, or 0.0.0.0 for all of this machine's.")
        if not 0 < self.watchdog_seconds < math.inf:
            raise UsageError(f"watchdog_seconds must be above 0, not {self.watchdog_seconds}.")
        if self.model.lora is not None:
            raise UsageError("Remove model.lora: each client chooses its own adapter.")
        for name in _CHOSEN_BY_CLIENTS:
            if getattr(self.learner, name) != getattr(LearnerSettings(), name):
                raise UsageError(f"Remove learner.{name}: it has no effect on a server, whose clients take the steps.")
        if self.model.routing_replay or self.learner.tp_degree > 1 or self.learner.compile_model:
            raise UsageError("The server works with none of model.routing_replay, tp_config and compile_model.")

    def engine_with_adapters(self) -> EngineConfig:
        """vLLM sets memory aside for adapters as it starts."""
        if self.engine.kind != "vllm":
            return self.engine
        arguments = {
            "enable_lora": True,
            "max_loras": self.limits.adapters,
            "max_lora_rank": min(rank for rank in _VLLM_RANKS if rank >= self.limits.lora_rank),
            "max_logprobs": max(self.limits.top_logprobs, 20),
        }
        return self.engine.replace(vllm_args=self.engine.vllm_args | arguments)
