"""How a verifier keeps slow set-up from counting against a sample's time limit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

untimed: Callable[[], AbstractContextManager[None]] = nullcontext
"""A worker replaces this, to stop its sample's clock during a slow import."""


def restart() -> None:
    """Gives the sample its whole time again, for work in steps that have limits of their own."""
    with untimed():
        pass
