"""The CUDA stacks: an image, and pins of every package, that suit a cluster's driver."""

import re
from dataclasses import dataclass
from pathlib import Path

from olmo_rl.errors import UsageError
from olmo_rl.run.launch_config import LaunchConfig


@dataclass(frozen=True)
class Stack:
    cuda: int
    """The major version, which the driver must support."""
    name: str
    """As PyTorch names its builds."""
    image: str
    """The member of OLMo-core's `OLMoCoreBeakerImage`."""
    on_pypi: bool
    """Whether PyPI's builds of torch and vLLM are this stack's."""

    def pins(self) -> dict[str, str]:
        """Every package's version, by its name."""
        lines = (Path(__file__).parent / "pins" / f"{self.name}.txt").read_text().splitlines()
        return dict(line.split("==") for line in lines if not line.startswith("#"))

    def vllm_wheel(self) -> str:
        """Where vLLM publishes a build that PyPI lacks."""
        version = self.pins()["vllm"]
        release = f"https://github.com/vllm-project/vllm/releases/download/v{version.partition('+')[0]}"
        return f"{release}/vllm-{version.replace('+', '%2B')}-cp38-abi3-manylinux_2_28_x86_64.whl"


STACKS = {
    12: Stack(12, "cu129", image="stable", on_pypi=False),
    13: Stack(13, "cu130", image="stable_cu130", on_pypi=True),
}
_CLUSTER_CUDA = {"jupiter": 12, "ceres": 12, "saturn": 12, "holmes": 13}
_ANY_DRIVER = 12
"""For a cluster that is not listed: a newer driver also runs an older stack."""


def known_cuda(launch: LaunchConfig) -> dict[str, int | None]:
    """The CUDA version of each cluster or host that may run the job, or None if it is not known."""
    versions = {}
    for place in launch.hostnames or launch.clusters:
        # "ai2/jupiter", "ai2/jupiter-cirrascale-2" and the host "jupiter-cs-aus-101" all begin with the same word.
        word = re.split(r"[-.]", place.rpartition("/")[2].lower())[0]
        versions[place] = _CLUSTER_CUDA.get(word)
    return versions


def choose_stack(launch: LaunchConfig) -> Stack:
    if launch.cuda is not None:
        return STACKS[launch.cuda]
    places = {version: place for place, version in known_cuda(launch).items() if version is not None}
    if len(places) > 1 and launch.gpus != 0:
        needs = " and ".join(f"{place} takes CUDA {version}" for version, place in places.items())
        raise UsageError(
            f"One job has one CUDA stack, but {needs}. Launch on one kind, or choose the stack with launch.cuda."
        )
    return STACKS[min(places, default=_ANY_DRIVER)]
