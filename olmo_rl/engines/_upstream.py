"""The private names of Ray that this layer uses."""

from typing import Any


def start_ray_node(*, head: bool, **parameters: Any) -> Any:
    """What `ray start` does, less the dashboard, the autoscaler and the client server.

    They take seconds to start and listen on ports of their own, and the dashboard is what probes cloud metadata
    addresses. `ray start` also cannot join a second node on loopback. The result has `address` and `dead_processes()`.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    settings = RayParams(include_dashboard=False, no_monitor=True, **parameters)
    return BareNode(settings, head=head, shutdown_at_exit=False, spawn_reaper=False)
