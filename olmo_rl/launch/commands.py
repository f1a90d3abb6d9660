"""A config's sections as the command lines that a job runs beside training: `vllm serve` and `olmo-rl eval`."""

import dataclasses
import json
from typing import Any

from olmo_rl.data.config import as_source
from olmo_rl.envs.settings import EnvSettings
from olmo_rl.errors import UsageError
from olmo_rl.launch.node.manifest import Judge
from olmo_rl.run.codec import encode
from olmo_rl.run.config import BaseRunConfig, RunConfig
from olmo_rl.run.launch_config import JudgeServerConfig

_JUDGE_ARGS_OF_OURS = ("model", "host", "port", "api_key", "tensor_parallel_size", "served_model_name")
# How many engines there are, and where, follows from the evaluation's own node.
_ENGINE_KEYS_OF_TRAINING = ("count", "ray", "ray_address", "take_turns", "gpu_memory")


def judge_server(config: BaseRunConfig) -> Judge | None:
    server: JudgeServerConfig | None = config.launch.judge
    if server is None:
        return None
    settings = config.data_loader.rewards.judge if isinstance(config, RunConfig) else None
    if settings is None or not settings.model:
        raise UsageError("launch.judge serves data_loader.rewards.judge.model, which is not set. Name a model.")
    if settings.url:
        raise UsageError("launch.judge starts a server, but data_loader.rewards.judge.url names another. Remove one.")
    for name in server.vllm_args:
        if name.replace("-", "_") in _JUDGE_ARGS_OF_OURS:
            raise UsageError(f"Remove '{name}' from launch.judge.vllm_args: the job decides it.")

    options: dict[str, Any] = {"max_model_len": settings.context_tokens, "uvicorn_log_level": "warning"}
    if config.launch.gpus != 0:
        options["tensor_parallel_size"] = server.gpus
    arguments = [settings.model]
    for name, value in (options | server.vllm_args).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            arguments.append(f"--{flag}={_as_text(value)}")
    return Judge(server.gpus, arguments, settings.api_key_env)


def evaluation_plan(config: RunConfig) -> dict[str, Any]:
    """The arguments of `olmo-rl eval` for each set, and those for its engines. An export brings its own template."""
    settings, loader = config.eval, config.data_loader
    shared = [
        f"--samples={settings.samples}",
        f"--temperature={settings.temperature}",
        f"--top-p={settings.top_p}",
        f"--max-tokens={settings.max_tokens or loader.max_tokens}",
        f"--max-prompt-tokens={config.dataset.max_prompt_tokens}",
        *(f"--stop={text}" for text in loader.stop_strings),
    ]
    loader_data = encode(loader, type(loader))
    for key in ("rewards", *(field.name for field in dataclasses.fields(EnvSettings))):
        shared.append(f"--data_loader.{key}={_as_text(loader_data[key])}")

    sets = {}
    for name, entry in settings.sets.items():
        source = as_source(entry)
        if source.fraction not in (None, 1):
            raise UsageError(f"An evaluation job takes a count of problems. Replace eval.sets.{name}.fraction.")
        arguments = [f"--data={source.path}", *shared]
        for option in ("split", "subset", "count", "prompt_column", "answer_column", "encoding"):
            if (value := getattr(source, option)) is not None:
                arguments.append(f"--{option.replace('_', '-')}={value}")
        verifiers = source.verifier or settings.verifier or []
        for verifier in [verifiers] if isinstance(verifiers, str) else verifiers:
            arguments.append(f"--verifier={verifier}")
        sets[name] = arguments

    engine = []
    for key, value in loader_data["engine"].items():
        if key not in _ENGINE_KEYS_OF_TRAINING:
            engine.append(f"--engine.{key}={_as_text(value)}")
    return {"sets": sets, "engine": engine}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
