"""What this process has sent over TCP, as Linux counts it."""

import socket
import struct

import psutil

_BYTES_ACKED_OFFSET = 120
"""Of `tcpi_bytes_acked` in `struct tcp_info`."""
_seen: dict[tuple[object, object], int] = {}


def bytes_sent() -> int:
    """On all connections, calls included. One that has closed counts as it did when this last saw it."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            try:
                with socket.fromfd(connection.fd, connection.family, connection.type) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED_OFFSET + 8)
            except OSError:  # It closed just now.
                continue
            (_seen[connection.laddr, connection.raddr],) = struct.unpack_from("Q", info, _BYTES_ACKED_OFFSET)
    return sum(_seen.values())
