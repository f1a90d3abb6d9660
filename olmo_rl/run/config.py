"""The config of a whole run, and how it becomes a Trainer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from olmo_core.config import Config
from olmo_core.train import Duration, Trainer, TrainerConfig
from olmo_core.train.callbacks import CheckpointerCallback, WandBCallback

from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.errors import UsageError
from olmo_rl.evals.config import EvalConfig, warn_of_the_default_verifier
from olmo_rl.evals.contamination import warn_of_overlap
from olmo_rl.field_types import check_at_most, check_field_types
from olmo_rl.nn.config import ModelConfig, as_model_config
from olmo_rl.nn.hub import context_length, load_hf_config, load_tokenizer
from olmo_rl.rewards.mismatches import warn_of_unasked_math_format, warn_of_unused_verifiers
from olmo_rl.run.codec import encode
from olmo_rl.run.launch_config import LaunchConfig
from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.formats import Format
from olmo_rl.store.integrity import damaged_checkpoint
from olmo_rl.store.mirror import SCHEMES
from olmo_rl.store.rollouts import read_table
from olmo_rl.store.settings import check_settings
from olmo_rl.train.base_module import LearnerTrainModuleConfig
from olmo_rl.train.diagnostics import DiagnosticsCallback
from olmo_rl.train.eval_callback import EvalCallback
from olmo_rl.train.export_callback import ExportCallback
from olmo_rl.train.loaders.rollouts import RolloutDataLoaderConfig
from olmo_rl.train.policy_module import PolicyTrainModuleConfig
from olmo_rl.train.stock_callbacks import check_callbacks
from olmo_rl.train.wandb_callback import WandBRunCallback, check_wandb

FORMAT: Format[dict[str, Any]] = Format()
"""A new key has a default and needs no new version. A key that moves or changes its meaning does."""


def trainer_config(name: str = "run", steps: int = 100, save_every: int = 50) -> TrainerConfig:
    """OLMo-core's `TrainerConfig`, with the callbacks that most runs want, saving in `runs/{name}`."""
    return TrainerConfig(
        save_folder=f"runs/{name}",
        max_duration=Duration.steps(steps),
        callbacks={
            "checkpointer": CheckpointerCallback(save_interval=save_every),
            "export": ExportCallback(),
            "wandb": WandBCallback(enabled=False, project="olmo-rl"),
        },
    )


@dataclass(kw_only=True)
class BaseRunConfig(Config, ABC):
    format: int = FORMAT.version
    """The version of this config's layout."""
    model: ModelConfig
    """The model to train."""
    train_module: LearnerTrainModuleConfig
    """How it learns."""
    trainer: TrainerConfig = field(default_factory=trainer_config)
    """OLMo-core's own: the save folder, the duration, and callbacks such as `checkpointer` and `export`."""
    threads: int | None = None
    """Each learner's CPU threads. Rounding depends on it, so a run records its count and resumes with it."""
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    """The Beaker job that `olmo-rl launch` submits."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_model_config(value) if name == "model" else value)

    def validate(self) -> None:
        """Checks values only: it reads no file and loads no model."""
        FORMAT.upgrade("The config", self.format, {})
        check_field_types(self)
        self.model.validate()
        self.launch.validate()
        check_callbacks(self.trainer.callbacks)
        if self.trainer.max_duration.value < 0:
            raise UsageError("The number of steps (trainer.max_duration.value) must be 0 or more.")
        scheme, is_url, place = str(self.trainer.save_folder).rpartition("://")
        if not place or (is_url and (scheme not in SCHEMES or "/" not in place.strip("/"))):
            raise UsageError(
                "The save folder must be a path that all ranks share, or a URL such as s3://bucket/run "
                f"({', '.join(SCHEMES)}), not '{self.trainer.save_folder}'."
            )
        if self.threads is not None and self.threads < 1:
            raise UsageError("threads must be at least 1.")
        check_at_most(self, "", threads=4096)
        for name in ("save_thread_count", "load_thread_count"):  # OLMo-core looks only at the first save or load.
            if (count := getattr(self.trainer.checkpointer, name)) is not None and not 1 <= count <= 4096:
                raise UsageError(f"trainer.checkpointer.{name} must be from 1 to 4,096, not {count:,}.")

    @abstractmethod
    def build(self) -> Trainer:
        """Reads and checks all that it can before it loads the model."""

    def fixed_settings(self) -> dict[str, Any]:
        """What a checkpoint's tensors depend on, by config key."""
        return {"model.lora": self.model.lora}


@dataclass(kw_only=True)
class RunConfig(BaseRunConfig):
    """A reinforcement-learning run.

    start_run(RunConfig(model=ModelConfig("Qwen/Qwen3-0.6B"), dataset=PromptDatasetConfig(["gsm8k"])))
    """

    dataset: PromptDatasetConfig
    """The prompts to train on."""
    data_loader: RolloutDataLoaderConfig = field(default_factory=RolloutDataLoaderConfig)
    """Sampling, engines and rewards."""
    train_module: PolicyTrainModuleConfig = field(default_factory=PolicyTrainModuleConfig)
    """The loss, the optimizer and the parallelism."""
    eval: EvalConfig = field(default_factory=EvalConfig)
    """Evaluation during training."""

    def validate(self) -> None:
        super().validate()
        for section in (self.dataset, self.data_loader, self.train_module, self.eval):
            section.validate()
        self.train_module.check_sampling(self.data_loader)
        if self.model.lora is not None and self.train_module.reference.update_every is not None:
            raise UsageError("Under LoRA the reference is the base model: remove train_module.reference.update_every.")
        if self.train_module.mini_batches > self.data_loader.prompts_per_step * self.data_loader.samples_per_prompt:
            raise UsageError("train_module.mini_batches is more than the episodes of a step. Lower it.")

    def fixed_settings(self) -> dict[str, Any]:
        module = self.train_module
        return super().fixed_settings() | {
            "train_module.optim.type": module.optim.registered_name,
            "train_module.loss.kl_weight above 0": module.loss.kl_weight > 0,
            "train_module.reference": module.reference,
        }

    def build(self) -> Trainer:
        self.validate()
        check_wandb(self.trainer.callbacks)
        context = context_length(load_hf_config(self.model.source))
        tokenizer = load_tokenizer(self.model.source)
        dataset = self.dataset.build(tokenizer)
        self.data_loader.check(dataset)
        eval_sets = self.eval.build(self.dataset, tokenizer)
        for prompts in eval_sets.values():
            self.data_loader.rewards.check_dataset(prompts)
            prompts.warn_past_context(context, self.eval.max_tokens or self.data_loader.max_tokens)
        warn_of_unasked_math_format(self.data_loader.rewards, dataset)
        warn_of_the_default_verifier(self.eval, dataset, eval_sets)
        warn_of_overlap(dataset, eval_sets)
        warn_of_unused_verifiers(self.data_loader.rewards, [dataset, *eval_sets.values()])
        folder = RunFolder(self.trainer.save_folder)
        if steps := folder.checkpoint_steps():
            checkpoint = folder.checkpoint(steps[-1])
            if not (checkpoint / LEDGER_FILE).exists():
                raise damaged_checkpoint(checkpoint, f"{LEDGER_FILE} is missing")
            header, _ = read_table(checkpoint / LEDGER_FILE, columns=[])
            check_settings(header["settings"], self.data_loader.fixed_settings(dataset))

        module = self.train_module.build(self.model)
        loader = self.data_loader.build(dataset, dp_process_group=module.dp_process_group)
        trainer = self.trainer.copy().build(module, loader)
        trainer.add_callback("olmo_rl_eval", EvalCallback(self.eval, eval_sets))
        trainer.add_callback("olmo_rl_diagnostics", DiagnosticsCallback())
        trainer.add_callback("olmo_rl_wandb", WandBRunCallback(encode(self, type(self))))
        return trainer
