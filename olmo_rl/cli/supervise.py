"""Showing a run's progress, and turning its end into an exit status."""

import os
from collections.abc import Callable
from typing import Any


def supervise(fit: Callable[[dict[str, Any]], Any]) -> int:
    """`fit` takes more callbacks, and returns the Trainer. A run that fails raises its error."""
    from olmo_rl.cli.closing import closing_summary
    from olmo_rl.cli.live_view import showing
    from olmo_rl.cli.progress import ProgressCallback, say

    # The ranks have not met yet, so only torchrun's variable tells them apart.
    if os.environ.get("RANK", "0") == "0":
        progress = ProgressCallback()
        with showing(progress):
            trainer = fit({"olmo_rl_progress": progress})
        say(closing_summary(trainer, progress))
    else:
        trainer = fit({})
    return trainer.train_module.supervisor.ending.exit_status
