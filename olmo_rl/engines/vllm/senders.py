"""The learner's ends of vLLM's own `nccl` and `ipc` transfers.

vLLM's trainer-side classes want the whole model in one call, and the `ipc` one makes collectives on the learners'
default group, so these speak to its worker-side classes directly, a bucket at a time.
"""

import base64
import functools
import pickle
import threading
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from olmo_rl.distributed.buckets import Bucket
from olmo_rl.distributed.transport import describe, listen
from olmo_rl.errors import RunError


class NcclSender:
    """To an engine on other GPUs."""

    def __init__(self, address: str, receivers: int, device: torch.device, engine_index: int) -> None:
        self._listener, self._device, self._engine_index = listen(address), device, engine_index
        self._closed = False
        self._queuing = threading.Lock()
        self._communicator: Any = None
        self.init_info: dict[str, Any] = {
            "master_address": address,
            "master_port": self._listener.getsockname()[1],
            "rank_offset": 1,
            "world_size": 1 + receivers,
            "packed": False,
        }

    def connect(self) -> None:
        # Importing vLLM changes some of Inductor's settings, in this rank alone: look here if it compiles differently.
        from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
        from vllm.distributed.utils import StatelessProcessGroup

        info = self.init_info
        group = StatelessProcessGroup.create(
            info["master_address"], info["master_port"], 0, info["world_size"], listen_socket=self._listener
        )
        torch.cuda.set_device(self._device)
        # NCCL takes its buffers from outside PyTorch's cache, which by the time of a restart may hold all that is free.
        torch.cuda.empty_cache()
        self._stream = _stream_for(self._device, self._engine_index)
        with torch.cuda.stream(self._stream):
            self._communicator = PyNcclCommunicator(group, device=self._device)
        if self._communicator.disabled:
            raise RunError("vLLM could not load NCCL. Unset VLLM_DISABLE_PYNCCL, or set VLLM_NCCL_SO_PATH.")

    def update_info(self, bucket: Bucket) -> dict[str, Any]:
        return describe(bucket)

    def send(self, bucket: Bucket) -> None:
        with torch.cuda.device(self._device):
            tensors = [tensor.to(self._device) for _, tensor in bucket]
            self._stream.wait_stream(torch.cuda.default_stream(self._device))
            for tensor in tensors:
                with self._queuing:
                    if self._closed:
                        raise RunError("The engine's link was closed.")
                    self._communicator.broadcast(tensor, src=0, stream=self._stream)
            self._stream.synchronize()

    def close(self) -> None:
        self._listener.close()
        # vLLM marks a communicator as gone only after freeing it, so no broadcast may be queued from here on. One that
        # holds the lock for long is waiting for a frozen engine, and only the abort will end it.
        self._closed = True
        if self._queuing.acquire(timeout=1.0):
            self._queuing.release()
        if self._communicator is not None:
            self._communicator.destroy()  # This aborts, so it also ends a broadcast under way.


@functools.cache
def _stream_for(device: torch.device, engine_index: int) -> torch.cuda.Stream:
    """A broadcast to a frozen engine must hold up neither the learner's kernels nor another engine's weights.

    PyTorch hands out 32 streams in turn, so with a new one at each restart, engines would come to share them.
    """
    return torch.cuda.Stream(device)


class IpcSender:
    """To an engine on the learner's own GPU, which reads the tensors where they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.init_info: dict[str, Any] = {"packed": False}

    def connect(self) -> None:
        self._uuid = str(torch.cuda.get_device_properties(self._device).uuid)

    def update_info(self, bucket: Bucket) -> dict[str, Any]:
        # PyTorch keeps a shared tensor's memory until the other process has let go of it.
        with torch.cuda.device(self._device):
            torch.cuda.ipc_collect()
            handles = [{self._uuid: reduce_tensor(tensor.to(self._device))[1]} for _, tensor in bucket]
            torch.cuda.synchronize()
        return {**describe(bucket), "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()}

    def send(self, bucket: Bucket) -> None:
        """The handles were all there is to send."""

    def close(self) -> None:
        torch.cuda.ipc_collect()
