"""A job's first step: does this node's driver run the job's CUDA stack?

The image's Python runs this file before anything is installed, so it uses the standard library only.
"""

import ctypes
import json
import os
import socket
import sys
import threading
from pathlib import Path

PATIENCE_SECONDS = 45.0
_FIRST_DRIVER = {12: 525, 13: 580}
_AVOID = "Launch again, with launch.hostnames to avoid this node, and report it to the cluster's owners."


def find_problem(gpus: int, cuda: int) -> str | None:
    """Why that many GPUs cannot be used with that major version of CUDA, and the fix."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return f"it has no NVIDIA driver ({error}). {_AVOID}"
    version, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    name = f"its NVIDIA driver, for CUDA {major}.{minor},"
    if major < cuda:
        fix = f"Launch with --launch.cuda={major}, or on" if major in _FIRST_DRIVER else "Launch on"
        return (
            f"{name} is too old for the job's CUDA {cuda}. "
            f"{fix} a cluster whose driver is {_FIRST_DRIVER[cuda]} or later."
        )
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"{name} does not start (CUDA error {code}). {_AVOID}"
    if count.value < gpus:
        return f"{name} finds only {count.value}. {_AVOID}"
    return None


def main() -> None:
    job = json.loads(Path(os.environ["OLMO_RL_JOB"], "job.json").read_text())
    if not job["gpus"]:
        return
    # A broken driver may never return, and then only `os._exit` ends the process.
    answers: list[str | None] = []
    asking = threading.Thread(target=lambda: answers.append(find_problem(job["gpus"], job["cuda"])), daemon=True)
    asking.start()
    asking.join(PATIENCE_SECONDS)
    problem = answers[0] if answers else f"its NVIDIA driver does not answer. {_AVOID}"
    if problem is not None:
        node = os.environ.get("BEAKER_NODE_HOSTNAME") or socket.gethostname()
        print(
            f"olmo-rl: error: {node} cannot use the job's {job['gpus']} GPU(s): {problem}", file=sys.stderr, flush=True
        )
        os._exit(1)


if __name__ == "__main__":
    main()
