"""Serve the Tinker API, so that programs for its SDK train LoRA adapters of this model here."""

import argparse
import os
import secrets
import shlex
import sys

from olmo_rl.errors import UsageError, require_extra

EXAMPLE = """olmo-rl serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
  python -m olmo_rl.distributed.torchrun --nproc-per-node=4 -m olmo_rl serve Qwen/Qwen3-8B --engine.kind=vllm"""
TAKES_OVERRIDES = True

KEY_VARIABLE = "OLMO_RL_API_KEY"
_KEY_PREFIX = "tml-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the base model: a hub name, a folder, a checkpoint or a run")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free (default: %(default)s)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--save-folder", default="runs/serve", help="where checkpoints are kept (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    for module in ("tinker", "starlette", "uvicorn"):
        require_extra(module, "serve", "olmo-rl serve")
    given = os.environ.get(KEY_VARIABLE, "").strip()
    if given and not (given.startswith(_KEY_PREFIX) and given != _KEY_PREFIX and given.isascii()):
        raise UsageError(f"The SDK takes only a key of ASCII that begins with '{_KEY_PREFIX}'. Change {KEY_VARIABLE}.")
    key = given or _KEY_PREFIX + secrets.token_urlsafe(24)

    from olmo_rl.nn.config import ModelConfig
    from olmo_rl.run.overrides import override, parse_flags
    from olmo_rl.serve.config import ServeConfig
    from olmo_rl.serve.server import serve

    def announce(address: str, model: str) -> None:
        print(
            f"Serving {model}, with checkpoints in {args.save_folder}. Give its clients:", file=sys.stderr, flush=True
        )
        shown_key = f'"${KEY_VARIABLE}"' if given else key
        print(f"export TINKER_BASE_URL={shlex.quote(address)} TINKER_API_KEY={shown_key}", flush=True)

    config = ServeConfig(ModelConfig(args.model), args.save_folder, args.host, args.port)
    serve(override(config, parse_flags(args.overrides)), key, announce)
    return 0
