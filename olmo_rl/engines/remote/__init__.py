"""An engine in a process of its own, and the proxy that stands for it."""
