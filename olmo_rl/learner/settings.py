"""How a learner computes: its optimizer, packs, precision and parallel layout."""

from dataclasses import dataclass, field

import torch
from olmo_core.config import Config, DType
from olmo_core.nn.attention.ring import UlyssesContextParallelStyle
from olmo_core.optim import AdamWConfig, OptimConfig, SkipStepOptimizer
from olmo_core.train.train_module import (
    TransformerActivationCheckpointingConfig,
    TransformerContextParallelConfig,
    TransformerDataParallelConfig,
    TransformerPipelineParallelConfig,
    TransformerTensorParallelConfig,
)

from olmo_rl.errors import UsageError
from olmo_rl.field_types import check_field_types
from olmo_rl.nn.kernel_choice import AttentionChoice
from olmo_rl.nn.precision import Precision, compute_dtype


@dataclass
class UlyssesConfig(TransformerContextParallelConfig):
    """OLMo-core's config, for which a `degree` is enough."""

    def __post_init__(self) -> None:
        if self.ring is None and self.uly is None:
            self.uly = UlyssesContextParallelStyle()


@dataclass
class LearnerSettings(Config):
    """What a `Learner` reads. `LearnerConfig` adds the method that builds one."""

    optim: OptimConfig = field(
        default_factory=lambda: AdamWConfig(lr=1e-4, betas=(0.9, 0.95), eps=1e-12, weight_decay=0.0)
    )
    """An OLMo-core optimizer. Adam and AdamW run fused unless `fused` or `foreach` is set."""
    max_grad_norm: float | None = None
    """Gradients are scaled down to this norm."""
    pack_tokens: int = 2048
    """The most tokens in one forward pass on one rank, or on the ranks of `cp_config` together. It sets their memory.
    A longer sequence runs alone."""
    precision: Precision = "auto"
    """The precision of computation; `auto` is bfloat16 where the hardware has it. Master weights are float32."""
    attention: AttentionChoice = "auto"
    """The attention kernel. `auto` tries the flash kernels on a GPU and takes the fastest that works; `blocks` runs
    anywhere."""
    dp_config: TransformerDataParallelConfig | None = None
    """FSDP, HSDP or DDP. Several ranks use FSDP by default, and one process needs none."""
    tp_config: TransformerTensorParallelConfig | None = None
    """Tensor parallelism, with FSDP or HSDP."""
    pp_config: TransformerPipelineParallelConfig | None = None
    """Not supported: setting it is an error."""
    cp_config: UlyssesConfig | TransformerContextParallelConfig | None = None
    """Context parallelism: `degree` ranks divide each pack between them."""
    ac_config: TransformerActivationCheckpointingConfig | None = None
    """Activation checkpointing. The `budget` mode needs `compile_model`."""
    compile_model: bool = False
    """Compile each block. As in OLMo-core, it applies on GPUs only."""
    shared_prefix: bool = True
    """Compute tokens once when sequences in a pack begin with them, as a group's samples do with their prompt."""
    deterministic: bool = False
    """Run each sequence alone and in order, so that splitting a batch over calls changes no bit of its gradient.
    On N data-parallel ranks, every call but the last must hold a multiple of N sequences. It is slower."""
    witness: bool = True
    """Record what the backward pass saw of each sample that has an id."""

    def validate(self) -> None:
        check_field_types(self)
        if self.pp_config is not None:
            raise UsageError("Pipeline parallelism is not supported: remove pp_config, and use dp_config or tp_config.")
        if self.cp_config is not None and self.cp_config.ring is not None:
            raise UsageError("Context parallelism is Ulysses style only: remove cp_config.ring.")
        if self.cp_degree < 1:
            raise UsageError(f"cp_config.degree must be at least 1, not {self.cp_degree}.")
        if self.attention not in ("auto", "blocks") and (self.deterministic or self.precision == "float32"):
            raise UsageError(
                f"attention={self.attention} has no float32, and adds in no fixed order. "
                "With precision=float32 or deterministic, set attention=auto."
            )
        if self.pack_tokens < 1:
            raise UsageError(f"pack_tokens must be at least 1, not {self.pack_tokens}.")
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise UsageError(f"max_grad_norm must be above 0, or null for no clipping, not {self.max_grad_norm}.")
        for name in ("lr", "eps", "weight_decay"):
            value = getattr(self.optim, name, 0)
            if isinstance(value, int | float) and not 0 <= value < float("inf"):
                raise UsageError(f"optim.{name} must be a number from 0 up.")
        if not all(0 <= beta < 1 for beta in getattr(self.optim, "betas", None) or ()):
            raise UsageError("Each of optim.betas must be at least 0 and below 1.")
        try:
            optimizer = self.optim.optimizer()
        except ImportError as error:
            raise UsageError(f"optim is a {type(self.optim).__name__}. {error}") from None
        if issubclass(optimizer, SkipStepOptimizer):
            raise UsageError(
                f"{type(self.optim).__name__} skips steps out of the witness's sight. Use its plain form, such as "
                "AdamWConfig: a step with a non-finite gradient is skipped in any case."
            )
        if self.tp_config is not None and self.tp_config.degree < 1:
            raise UsageError(f"tp_config.degree must be at least 1, not {self.tp_config.degree}.")
        if self.tp_degree > 1 and self.dp_config is not None and self.dp_config.name == "ddp":
            raise UsageError("tp_config does not work with DDP: set dp_config.name to fsdp or hsdp.")
        if self.ac_config is not None and self.ac_config.mode == "budget":
            budget = self.ac_config.activation_memory_budget
            if not self.compile_model or budget is None or not 0 <= budget <= 1:
                raise UsageError("ac_config.mode 'budget' needs compile_model and an activation_memory_budget in 0..1.")
        sharded_dtype = self.dp_config.param_dtype if self.dp_config is not None else None
        if sharded_dtype not in (None, DType.float32, DType.bfloat16):
            raise UsageError(f"dp_config.param_dtype must be float32 or bfloat16, not {sharded_dtype}.")
        if self.precision != "auto" and sharded_dtype not in (None, self.precision):
            raise UsageError(
                f"precision is {self.precision} but dp_config.param_dtype is {sharded_dtype}: set only one."
            )

    @property
    def tp_degree(self) -> int:
        return 1 if self.tp_config is None else self.tp_config.degree

    @property
    def cp_degree(self) -> int:
        return 1 if self.cp_config is None else self.cp_config.degree

    def data_parallel_size(self, learners: int) -> int:
        """How many packs this many ranks run at once."""
        per_pack = self.tp_degree * self.cp_degree
        if learners % per_pack:
            raise UsageError(f"{self.degree_names} is {per_pack}, which does not divide the {learners} learner(s).")
        return learners // per_pack

    @property
    def degree_names(self) -> str:
        """For messages: the settings that say how many ranks share a pack."""
        degrees = {"tp_config.degree": self.tp_degree, "cp_config.degree": self.cp_degree}
        return " times ".join(name for name, degree in degrees.items() if degree > 1)

    def dtype(self, *, on_gpu: bool = False) -> torch.dtype:
        """The precision of computation on this machine or, with `on_gpu`, on a current GPU."""
        if self.dp_config is not None and self.dp_config.param_dtype is not None:
            return self.dp_config.param_dtype.as_pt()
        return torch.bfloat16 if on_gpu and self.precision == "auto" else compute_dtype(self.precision)
