"""Writes olmo_rl/launch/pins/, every package of a Beaker job for each CUDA stack. Run it as `make pins`.

It keeps to constraints.txt, and prefers the versions of the environment that runs it, which are the tested ones.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PINS = ROOT / "olmo_rl/launch/pins"
JOB_EXTRAS = ("vllm", "ray", "wandb", "beaker")
HEADER = "# Written by `make pins`. Do not edit.\n"

# The CUDA 12 builds of these are not on PyPI, so they are pinned by hand. torchcodec has none after 0.16.
CU129_BUILDS = {"torch": "2.13.0", "torchvision": "0.28.0", "torchaudio": "2.11.0", "torchcodec": "0.16.0"}
CU129_TORCH_REQUIRES = [
    "cuda-toolkit[cublas,cudart,cufft,cufile,cupti,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx]==12.9.1",
    "cuda-bindings>=12.9.4,<13",
    "nvidia-cudnn-cu12==9.20.0.48",
    "nvidia-cusparselt-cu12==0.8.1",
    "nvidia-nccl-cu12==2.29.7",
    "nvidia-nvshmem-cu12==3.4.5",
    "triton==3.7.1",
    *("filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"),
]
# What vLLM's build for CUDA 12 requires in place of these packages' `cu13` extras.
CU129_VLLM_REQUIRES = ["nvidia-cutlass-dsl==4.8.0", "humming-kernels[cu12]==0.1.17"]


def job_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], "uv"]
    for extra in JOB_EXTRAS:
        requirements += project["optional-dependencies"][extra]
    # vLLM asks for this only from Python 3.12 on, and the pins must suit 3.11 too.
    return [*requirements, "setuptools<81"]


def resolve(stack: str, requirements: list[str], overrides: list[str], excludes: list[str]) -> list[str]:
    """One `name==version` for each package that Linux needs under Python 3.11 or 3.12."""
    installed = {canonicalize_name(each.name): each.version for each in importlib.metadata.distributions()}
    earlier = PINS / f"{stack}.txt"
    preferred = [f"{name}=={version}" for name, version in installed.items() if "+" not in version]
    for pin in earlier.read_text().splitlines()[1:] if earlier.exists() else []:
        if pin.partition("==")[0] not in installed:
            preferred.append(pin)

    pins: list[str] = []
    for python in ("3.11", "3.12"):
        # uv prefers what its output file already holds.
        files = {"in": requirements, "overrides": overrides, "excludes": excludes, "pins": pins, "out": preferred}
        with tempfile.TemporaryDirectory() as folder:
            for name, lines in files.items():
                Path(folder, f"{name}.txt").write_text("\n".join(lines))
            command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
            command += [f"--python-version={python}", "--python-platform=x86_64-manylinux_2_31", "in.txt"]
            command += ["--overrides=overrides.txt", "--excludes=excludes.txt", "--output-file=out.txt"]
            subprocess.run([*command, "-c", "pins.txt", "-c", ROOT / "constraints.txt"], cwd=folder, check=True)
            pins = sorted({*pins, *Path(folder, "out.txt").read_text().splitlines()})
    return [pin for pin in pins if pin and not pin.startswith("#")]


def write(stack: str, pins: list[str]) -> None:
    (PINS / f"{stack}.txt").write_text(HEADER + "".join(f"{pin}\n" for pin in sorted(pins)))


def main() -> None:
    requirements = job_requirements()
    write("cu130", resolve("cu130", requirements, overrides=[], excludes=[]))
    pins = resolve("cu129", requirements + CU129_TORCH_REQUIRES, CU129_VLLM_REQUIRES, excludes=list(CU129_BUILDS))
    pins = [f"{pin}+cu129" if pin.startswith("vllm==") else pin for pin in pins]
    write("cu129", pins + [f"{name}=={version}+cu129" for name, version in CU129_BUILDS.items()])


if __name__ == "__main__":
    main()
