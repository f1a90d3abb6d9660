"""How to run real vLLM on a CPU, for any test. It suits tiny models.

Put `ENVIRONMENT` in the environment of the run, or of the Ray nodes if the test starts those. Then give
`EngineConfig(**SETTINGS)`, or `OVERRIDES` on the command line.
"""

import json
from pathlib import Path

ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TORCHDYNAMO_DISABLE": "1",
}
VLLM_ARGS = {
    "worker_cls": "tests.engines.vllm_kernels.Worker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 2**27,
    "block_size": 32,
}
SETTINGS = {"kind": "vllm", "precision": "float32", "vllm_args": VLLM_ARGS}
OVERRIDES = ["--engine.kind=vllm", "--engine.precision=float32", f"--engine.vllm_args={json.dumps(VLLM_ARGS)}"]
