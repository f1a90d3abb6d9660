"""Left to themselves, gloo and NCCL listen on the machine's public address, and neither authenticates."""

import os
import sys

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def keep_collectives_on_loopback() -> None:
    """For this process and those that it starts. An interface that the user named is left alone."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, LOOPBACK_INTERFACE)
