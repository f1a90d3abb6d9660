"""Showing a run's progress, and turning its end into an exit status."""

import signal
from collections.abc import Callable
from typing import Any


def supervise(fit: Callable[[dict[str, Any]], Any]) -> int:
    """`fit` takes more callbacks, and returns the Trainer. A signal's status is 128 plus its number, as in a shell."""
    from olmo_rl.train._upstream import cancel_reason

    trainer = fit({})
    if trainer.train_module.outcome != "interrupted":
        return 0
    return 128 + (signal.SIGINT if "SIGINT" in str(cancel_reason(trainer)) else signal.SIGTERM)
