"""The signals that the Trainer does not handle, or stops handling too soon."""

import os
import select
import signal
from collections.abc import Callable
from typing import Any


class SignalHandlers:
    """Installs handlers, and puts the earlier ones back at the end."""

    def __init__(self) -> None:
        self._earlier: dict[signal.Signals, Any] = {}

    def on_hangup(self, stop: Callable[[str], None]) -> None:
        """A closed terminal or a dropped ssh connection calls `stop`, unless the command ran under nohup."""

        def handle(*_: object) -> None:
            _discard_output_to_closed_terminal()
            stop("SIGHUP received")

        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            self._install(signal.SIGHUP, handle)

    def hold(self) -> None:
        """The Trainer gives up its handlers before the final save, which a second signal would then cut short."""
        for number in (signal.SIGINT, signal.SIGTERM):
            self._install(number, lambda *_: None)

    def restore(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())

    def _install(self, number: signal.Signals, handler: Callable[..., None]) -> None:
        self._earlier.setdefault(number, signal.signal(number, handler))


def _discard_output_to_closed_terminal() -> None:
    """Printing there raises an error, which would end the run before it saves."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLHUP | select.POLLERR)
    with open(os.devnull, "wb") as nowhere:
        for descriptor, _ in poll.poll(0):
            os.dup2(nowhere.fileno(), descriptor)
