"""The judge's vLLM server, beside the run."""

import json
import socket
import sys
import time
import urllib.request
from pathlib import Path

from olmo_rl.errors import RunError
from olmo_rl.launch.node.manifest import Judge
from olmo_rl.processes.child import Child
from olmo_rl.store.files import write_atomically

START_SECONDS = 3600.0
"""The first start downloads the model."""
MAX_RESTARTS = 3


class JudgeServer:
    """Serves at `address` to whoever has `key`. Once it answers, its URL is in `url_file`, for the other nodes."""

    def __init__(self, judge: Judge, gpus: list[str], address: str, key: str, url_file: Path) -> None:
        with socket.create_server((address, 0)) as reserved:
            port = reserved.getsockname()[1]
        self._root, self._url_file = f"http://{address}:{port}", url_file
        self._arguments = ["serve", *judge.arguments, f"--host={address}", f"--port={port}"]
        self._variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "VLLM_API_KEY": key,
            "VLLM_NO_USAGE_STATS": "1",
            # It never spans machines, so its own processes can meet on loopback.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._restarts = 0
        self._has_answered = False
        self._deadline = time.monotonic() + START_SECONDS
        self._child = self._start()

    def _start(self) -> Child:
        return Child("vllm.entrypoints.cli.main", arguments=self._arguments, variables=self._variables, to_log=False)

    def tend(self) -> None:
        """Call it often. It announces the server, restarts it if it ends, and raises RunError when that is no use."""
        if not self._child.alive:
            status = self._child.end().status
            if not self._has_answered or self._restarts == MAX_RESTARTS:
                raise RunError(f"The judge's server ended with status {status}, for the cause above. See launch.judge.")
            self._restarts += 1
            print(f"warning: the judge's server ended with status {status}, and starts again.", file=sys.stderr)
            self._child = self._start()
        elif not self._has_answered:
            if self._answers():
                self._has_answered = True
                write_atomically(self._url_file, json.dumps({"url": f"{self._root}/v1"}).encode())
            elif time.monotonic() > self._deadline:
                raise RunError(f"The judge's server did not answer within {START_SECONDS / 60:g} minutes.")

    def _answers(self) -> bool:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            without_proxy.open(f"{self._root}/health", timeout=2).close()
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._child.end()
        self._url_file.unlink(missing_ok=True)
