"""`python -m olmo_rl.launch.node.gpu_test N`: fails unless PyTorch computes on each of N GPUs.

The driver is known to be new enough by now, but the stack may have no kernels for this kind of GPU.
"""

import sys

import torch

from olmo_rl.distributed.driver import check_driver
from olmo_rl.errors import UsageError


def find_problem(gpus: int) -> str | None:
    try:
        for index in range(gpus):
            ones = torch.ones(8, 8, device=f"cuda:{index}")
            if (ones @ ones).sum().item() != 8**3:
                return f"GPU {index} multiplies wrongly"
    except RuntimeError as error:
        return str(error).strip()
    return None


if __name__ == "__main__":
    gpus = int(sys.argv[1])
    try:
        check_driver(gpus)
    except UsageError as error:
        sys.exit(f"olmo-rl: error: {error}")
    if problem := find_problem(gpus):
        sys.exit(
            f"olmo-rl: error: PyTorch {torch.__version__} cannot compute with this node's driver and GPUs: {problem}\n"
            "Choose the stack that suits them with launch.cuda, or avoid the node with launch.hostnames."
        )
