"""The metric that keeps a rank in its peers' bookkeeping collectives."""

from dataclasses import dataclass
from typing import Any

from olmo_core.train.callbacks import Callback

KEEPALIVE_METRIC = "_metrics_keepalive"


@dataclass
class KeepaliveCallback(Callback):
    """The Trainer skips the metric exchange on a rank that has recorded nothing, and its peers then wait for ever.

    trainer.add_callback("keepalive", KeepaliveCallback())  # Our own train modules add it themselves.
    """

    def pre_step(self, batch: dict[str, Any]) -> None:
        # `pre_step` runs on every rank at every step, trained or skipped, and before any save.
        self.trainer.record_metric(KEEPALIVE_METRIC, 0.0, reduce_type=None)
