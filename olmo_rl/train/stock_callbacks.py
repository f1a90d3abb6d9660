"""OLMo-core's callbacks that reach into its own train module or data loader: each is adapted, or refused."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from olmo_core.train import Trainer, callbacks
from olmo_core.train.common import OPTIM_GRAD_NORM_METRIC, TRAIN_CE_LOSS_METRIC

from olmo_rl import metric_names
from olmo_rl.errors import UsageError

_EVALUATE = "Use `eval.sets` or olmo_rl's EvalCallback, or evaluate the models that ExportCallback writes."
_REFUSED: dict[type, str] = {
    callbacks.BatchSizeSchedulerCallback: (
        "a step's size cannot change within a run. Start a new run from this one's checkpoint (trainer.load_path), "
        "with another data_loader.prompts_per_step."
    ),
    callbacks.SequenceLengthSchedulerCallback: (
        "it cuts batches of pre-training text. Train in stages: raise data_loader.max_tokens, and resume."
    ),
    callbacks.GAPMonitorCallback: (
        f"its hooks expect batches of one shape. Watch {metric_names.GRAD_NORM} and DiagnosticsCallback's warnings, or "
        "read `trainer.train_module.learner.model` in a callback of your own."
    ),
    callbacks.ModelMergeCallback: (
        "it swaps weights under the engines, and saves them as a checkpoint that could not resume. Set "
        "ExportCallback's `every`, and average the exported models."
    ),
    callbacks.EvaluatorCallback: f"it needs OLMo-core's own train module. {_EVALUATE}",
    callbacks.LMEvaluatorCallbackConfig: f"it needs OLMo-core's own train module. {_EVALUATE}",
    callbacks.DownstreamEvaluatorCallbackConfig: f"it needs OLMo-core's own train module. {_EVALUATE}",
}
_NEED_A_GPU = (callbacks.NvidiaProfilerCallback, callbacks.TorchMemoryHistoryCallback)


def check_callbacks(named: Mapping[str, Any]) -> None:
    """Refuses those that cannot work, with what to use instead. One that is not enabled does nothing, and may stay."""
    for name, callback in named.items():
        for kind, reason in _REFUSED.items():
            if isinstance(callback, kind) and getattr(callback, "enabled", True):
                raise UsageError(f"Remove the callback '{name}', a {type(callback).__name__}: {reason}")


def adapt_callbacks(trainer: Trainer, adapt_converter: Callable[[callbacks.HFConverterCallback], None]) -> None:
    """Checks and adapts the Trainer's callbacks: those that it has, and each that is added later."""

    def adapt(name: str, callback: callbacks.Callback) -> None:
        check_callbacks({name: callback})
        if isinstance(callback, _NEED_A_GPU) and callback.enabled and not torch.cuda.is_available():
            raise UsageError(f"{type(callback).__name__} needs a GPU. Remove '{name}', or use ProfilerCallback.")
        if isinstance(callback, callbacks.HFConverterCallback) and callback.enabled:
            adapt_converter(callback)
        if isinstance(callback, callbacks.StabilityMonitorCallback):
            # Under OLMo-core's names it would find no metric, and report a stable run.
            if callback.grad_norm_metric_name == OPTIM_GRAD_NORM_METRIC:
                callback.grad_norm_metric_name = metric_names.GRAD_NORM
            if callback.loss_metric_name == TRAIN_CE_LOSS_METRIC:
                callback.loss_metric_name = metric_names.TRAIN_FIGURE.format(FIGURE="loss")

    add_callback = trainer.add_callback

    @functools.wraps(add_callback)
    def adapt_and_add(name: str, callback: callbacks.Callback) -> None:
        adapt(name, callback)
        add_callback(name, callback)

    for name, callback in trainer.callbacks.items():
        adapt(name, callback)
    patched: Any = trainer
    patched.add_callback = adapt_and_add
