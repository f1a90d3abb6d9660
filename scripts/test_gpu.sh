#!/usr/bin/env bash
# The tests that need a GPU, and then the learner's speed. It installs only if no environment here can run them.
set -euo pipefail
cd "$(dirname "$0")/.."

can_test() {
  "$1" -c '
import sys
from importlib.util import find_spec
sys.exit(not all(map(find_spec, ["olmo_core", "transformers", "datasets", "math_verify", "pytest", "pytest_timeout"])))
' 2> /dev/null
}

python=${PYTHON:-python3}
if can_test .venv/bin/python; then
  python=.venv/bin/python
elif ! can_test "$python"; then
  make .venv/.installed-dev
  python=.venv/bin/python
fi
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no CUDA device.")'

export HF_HUB_OFFLINE=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
# Only these files are imported, since others need packages that a GPU image may lack.
mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' tests | sort)
status=0
"$python" -m pytest -m gpu -rs --durations 5 "${files[@]}" || status=$?
"$python" scripts/bench/gpu.py
exit "$status"
