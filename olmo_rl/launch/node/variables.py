"""The environment variables that divide a node's GPUs and choose its network."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from olmo_rl.engines.placement import gpu_names
from olmo_rl.launch.node.manifest import Manifest

_INFINIBAND_HOSTS = ("jupiter", "ceres", "titan")


class Gpus(NamedTuple):
    """A node's GPUs, as CUDA_VISIBLE_DEVICES names them."""

    learners: list[str]
    engines: list[str]
    judge: list[str]


def divide_gpus(names: list[str], learners: int, judge: int) -> Gpus:
    judge_from = max(0, len(names) - judge)
    return Gpus(names[:learners], names[learners:judge_from], names[judge_from:])


def node_gpus(manifest: Manifest, learners: int, is_last: bool) -> Gpus:
    judge = manifest.judge.gpus if manifest.judge and is_last else 0
    return divide_gpus(gpu_names(manifest.gpus), learners, judge)


def network_variables(address: str, nodes: int, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Where gloo and NCCL listen. `address` is this node's, on the way to the leader. What the user set stays."""
    variables = {}
    # Left to itself, gloo takes whatever the host's name resolves to, which other nodes may not reach.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            variables["GLOO_SOCKET_IFNAME"] = interface
            if nodes == 1:
                variables["NCCL_SOCKET_IFNAME"] = interface
    if nodes > 1 and environment.get("BEAKER_NODE_HOSTNAME", "").startswith(_INFINIBAND_HOSTS):
        # OLMo-core sets these for learners only, and the engines receive weights over the same network.
        variables |= {"NCCL_IB_HCA": "^=mlx5_bond_0", "NCCL_SOCKET_IFNAME": "ib"}
    return {name: value for name, value in variables.items() if name not in environment}


def learner_variables(manifest: Manifest, gpus: Gpus, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    variables = {"NUM_NODES": str(len(manifest.learners))}  # OLMo-core's HSDP has a replica for each.
    if gpus.judge:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.learners + gpus.engines)
    # Every pack has another length, which fragments fixed segments. But CUDA IPC cannot share expandable ones.
    user_chose = "PYTORCH_ALLOC_CONF" in environment or "PYTORCH_CUDA_ALLOC_CONF" in environment
    if gpus.learners and manifest.task != "eval" and not manifest.engine_shares_gpu and not user_chose:
        variables["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    return variables
