#!/usr/bin/env bash
# Installs this checkout, with the extras named in $1, into .venv.
set -euo pipefail
python=${PYTHON:-python3}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "olmo-rl needs Python 3.11 or later. Name one with: make PYTHON=python3.12 ..." >&2
  exit 2
fi
[ -x .venv/bin/python ] || "$python" -m venv .venv

# pip chooses torch, as it honours this machine's settings and may know a CPU build. uv is faster for the rest.
.venv/bin/python -m pip install --quiet -c constraints.txt torch uv

# vLLM's GPU packages take gigabytes, and its torchvision fails to import beside a CPU build of torch.
excluded=.venv/excluded.txt
: > "$excluded"
if .venv/bin/python -c 'import sys, torch; sys.exit(torch.version.cuda is not None)' 2> /dev/null; then
  printf '%s\n' torchvision torchaudio torchcodec triton flashinfer-python nvidia-cutlass-dsl nvidia-cudnn-frontend \
    quack-kernels tilelang tokenspeed-mla humming-kernels pynvvideocodec nccl-extensions nccl4py > "$excluded"
fi
.venv/bin/uv pip install --quiet --python .venv --compile-bytecode -c constraints.txt --excludes "$excluded" -e "$1"
