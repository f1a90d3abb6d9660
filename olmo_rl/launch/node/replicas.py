"""How a job's replicas find each other, and end together.

The leader writes a token and its ports to a private file in the save folder, so that no secret is in the spec and jobs
that share a host share no port. The others connect to it, and the connections then carry exit statuses, one byte each.
A connection that closes is a replica that died.
"""

import contextlib
import json
import os
import secrets
import select
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from olmo_rl.errors import RunError

POLL_SECONDS = 0.2
JOIN_SECONDS = 1800.0
"""A replica may have had to build the job's environment first."""
_WELCOME = b"+"


class Meeting(NamedTuple):
    token: str
    port: int
    torch_port: int
    ray_port: int


class Replicas:
    """The leader is connected to every other replica, and they to the leader alone."""

    meeting: Meeting

    def __init__(self, rank: int, count: int, leader: str) -> None:
        self.rank, self.count, self.leader = rank, count, leader
        self._peers: list[socket.socket] = []

    def join(self, file: Path, stopped: Callable[[], bool]) -> None:
        """Returns when all are connected, or early once `stopped()`."""
        deadline = time.monotonic() + JOIN_SECONDS

        def waiting() -> bool:
            if time.monotonic() > deadline:
                raise RunError(f"The replicas did not meet in {JOIN_SECONDS:g} s. Do all of them see {file.parent}?")
            return len(self._peers) < (1 if self.rank else self.count - 1) and not stopped()

        if self.rank == 0:
            self._lead(file, waiting)
        while waiting():
            # The file may be absent yet, or left by a leader that was killed.
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._follow(Meeting(*json.loads(file.read_text())))
            time.sleep(POLL_SECONDS)

    def _lead(self, file: Path, waiting: Callable[[], bool]) -> None:
        with contextlib.ExitStack() as stack:
            host = "127.0.0.1" if socket.gethostbyname(self.leader).startswith("127.") else ""
            server, *reserved = (stack.enter_context(socket.create_server((host, 0))) for _ in range(3))
            self.meeting = Meeting(secrets.token_hex(32), *(s.getsockname()[1] for s in (server, *reserved)))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            stack.callback(file.unlink, missing_ok=True)
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
                json.dump(self.meeting, stream)
            server.settimeout(POLL_SECONDS)
            while waiting():
                with contextlib.suppress(OSError):
                    peer = server.accept()[0]
                    peer.settimeout(10)
                    token = self.meeting.token.encode()
                    if secrets.compare_digest(peer.recv(len(token)), token):
                        peer.sendall(_WELCOME)
                        self._keep(peer)

    def _follow(self, meeting: Meeting) -> None:
        peer = socket.create_connection((self.leader, meeting.port), timeout=30)
        peer.sendall(meeting.token.encode())
        if peer.recv(1) == _WELCOME:
            self.meeting = meeting
            self._keep(peer)

    def _keep(self, peer: socket.socket) -> None:
        """Probes notice, in about two minutes, a machine that vanishes without closing anything."""
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 9)):
            if hasattr(socket, option):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._peers.append(peer)

    @property
    def connected(self) -> bool:
        return bool(self._peers)

    def announce(self, status: int) -> None:
        for peer in self._peers:
            with contextlib.suppress(OSError):
                peer.sendall(bytes([status]))

    def listen(self) -> int | None:
        """Waits a moment for a status. A lost replica's is 1."""
        for peer in select.select(self._peers, [], [], POLL_SECONDS)[0]:
            with contextlib.suppress(OSError):
                if message := peer.recv(1):
                    return message[0]
            self._peers.remove(peer)
            peer.close()
            return 1
        return None

    def close(self) -> None:
        while self._peers:
            self._peers.pop().close()
