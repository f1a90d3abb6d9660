"""Tells a machine whose GPUs PyTorch cannot use from one that has none. Only the second should fall back to the CPU."""

import os
import subprocess

import torch

from olmo_rl.errors import UsageError

_LEAST_DRIVER = {12: 525, 13: 580}
"""By the major version of CUDA."""


def check_assigned_gpus() -> None:
    """A Beaker job with GPUs must not train on its CPUs, whatever launched it, unless it has hidden those GPUs."""
    if (assigned := int(os.environ.get("BEAKER_ASSIGNED_GPU_COUNT") or 0)) and not _gpus_are_hidden():
        check_driver(assigned)


def check_driver(assigned_gpus: int = 0) -> None:
    """Raises UsageError, naming the driver and the fix, if there are GPUs here and PyTorch finds none.

    `assigned_gpus` is how many a scheduler gave this process. Without those, hiding the GPUs with an empty
    CUDA_VISIBLE_DEVICES asks for the CPU.
    """
    if torch.cuda.is_available():
        return
    if not assigned_gpus and _gpus_are_hidden():
        return
    driver = _driver_version()
    if driver is None and not assigned_gpus:
        return
    raise UsageError(f"This machine has a GPU that PyTorch cannot use. {_cause_and_fix(driver, torch.version.cuda)}")


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _driver_version() -> str | None:
    """None if no NVIDIA driver is here, and empty if one is here and does not answer."""
    try:
        answer = subprocess.run(
            ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"],
            capture_output=True,
            text=True,
            timeout=20,
        )
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return ""
    if answer.returncode == 0 and answer.stdout.strip():
        return answer.stdout.split()[0]
    # A container image may have the program with no GPU behind it.
    return "" if os.path.exists("/dev/nvidiactl") else None


def _cause_and_fix(driver: str | None, cuda: str | None) -> str:
    if not driver:
        return "Its NVIDIA driver does not answer. Run nvidia-smi to see why; a container must be given the GPUs."
    if cuda is None:
        return f"Its driver is {driver}, but this PyTorch is built for CPUs only. Install a CUDA build of PyTorch."
    least = _LEAST_DRIVER.get(int(cuda.split(".")[0]), 0)
    found = int(driver.split(".")[0])
    if found >= least:
        return (
            f"Its driver, {driver}, is new enough for PyTorch's CUDA {cuda}. Check CUDA_VISIBLE_DEVICES, and run "
            '`python -c "import torch; torch.cuda.init()"` to see the cause.'
        )
    fix = "Update the driver"
    if found >= _LEAST_DRIVER[12]:
        fix += ", or install the CUDA 12 builds of PyTorch and vLLM (for a Beaker job, set launch.cuda=12)"
    return f"Its driver is {driver}, and this PyTorch, built for CUDA {cuda}, needs {least} or later. {fix}."
