"""vLLM's engine arguments for an `EngineSpec`."""

from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs

from olmo_rl.engines.spec import EngineSpec
from olmo_rl.errors import UsageError, suggest

STEP_TOKENS = 8192
"""What vLLM's own entry points give an H100. With no such entry point it would take 2,048."""


def engine_arguments(spec: EngineSpec, folder: Path) -> dict[str, Any]:
    """`folder` holds the model's config, from which vLLM also reads `head_dtype`."""
    known = AsyncEngineArgs.__dataclass_fields__
    for name in spec.vllm_args:
        if name not in known:
            raise UsageError(f"engine.vllm_args: vLLM has no argument '{name}'. {suggest(name, known)}")
    arguments = {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "dtype": str(spec.dtype).removeprefix("torch."),
        "max_model_len": spec.max_length,
        "max_num_seqs": 2 * spec.max_sequences,  # Urgent requests have places of their own.
        "tensor_parallel_size": spec.tensor_parallel,
        "distributed_executor_backend": "mp" if spec.tensor_parallel > 1 else "uni",
        "gpu_memory_utilization": spec.gpu_memory,
        "enable_sleep_mode": spec.sleeps and spec.on_gpu,
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",
        "logprobs_mode": "processed_logprobs",  # The default ignores temperature.
        "disable_log_stats": True,
        "weight_transfer_config": {"backend": spec.transport},
        "worker_extension_cls": "olmo_rl.engines.vllm.worker.WorkerExtension",
    }
    if getattr(spec.hf_config, "return_routes", False):
        if not spec.on_gpu:
            raise UsageError("vLLM reports its experts only on a GPU. For model.routing_replay, set engine.kind=torch.")
        arguments["enable_return_routed_experts"] = True
    if not spec.on_gpu:
        arguments["enable_chunked_prefill"] = False  # On a CPU, vLLM dies when it splits a seeded request's prefill.
    elif spec.vllm_args.get("enable_chunked_prefill", True):
        arguments["max_num_batched_tokens"] = max(STEP_TOKENS, 2 * spec.max_sequences)
    return {**arguments, **spec.vllm_args}
