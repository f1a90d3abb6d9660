"""The address of a Ray cluster, as settings and nodes give it."""

from olmo_rl.errors import UsageError


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UsageError(f"The Ray address '{address}' must have the form host:port, such as 10.0.0.1:6379.")
    return host, int(port)
