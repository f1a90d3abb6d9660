"""What this process has sent over TCP, as Linux counts it."""

import socket
import struct

import psutil

_COUNTERS = struct.Struct("200xQQ")
"""`tcpi_bytes_sent` and `tcpi_bytes_retrans` in `struct tcp_info`. `tcpi_bytes_acked` lags while an ACK is delayed."""
_seen: dict[tuple[object, object], int] = {}


def bytes_sent() -> int:
    """On all connections, calls included. One that has closed counts as it did when this last saw it."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            try:
                with socket.fromfd(connection.fd, connection.family, connection.type) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTERS.size)
            except OSError:  # It closed just now.
                continue
            sent, sent_again = _COUNTERS.unpack(info)
            _seen[connection.laddr, connection.raddr] = sent - sent_again
    return sum(_seen.values())
