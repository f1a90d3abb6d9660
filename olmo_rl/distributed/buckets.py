"""One pass over the learner's weights feeds any number of engines, and only a few buckets exist at a time."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from olmo_rl.errors import UsageError
from olmo_rl.types import Weights

Bucket = list[tuple[str, torch.Tensor]]

BUCKET_ELEMENTS = 2**26
_TICK_SECONDS = 0.05


def buckets(weights: Weights, dtype: torch.dtype | None = None) -> Iterator[Bucket]:
    """Runs of contiguous tensors. Each ends with the tensor that takes it to `BUCKET_ELEMENTS`.

    Raises UsageError at the end unless the tensors were those that `weights.shapes` announced.
    """
    bucket: Bucket = []
    elements = 0
    due = {name: tuple(shape) for name, shape in weights.shapes.items()}
    problems = []
    for name, tensor in weights.tensors():
        if due.pop(name, None) != tuple(tensor.shape):
            problems.append(f"{name} came twice, or unannounced, or in another shape")
            continue
        bucket.append((name, tensor.detach().to(dtype or tensor.dtype).contiguous()))
        elements += tensor.numel()
        if elements >= BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
    if problems := problems + [f"{name} is missing" for name in due]:
        raise UsageError(f"The new weights are not whole: {'; '.join(problems[:3])}.")
    if bucket:
        yield bucket


class Feed:
    """Weights that arrive a bucket at a time, for a `receiver` that reads them on a thread of its own."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], receiver: Callable[[Weights], None], patience: float
    ) -> None:
        self.shapes = shapes
        self.error: BaseException | None = None
        self._patience = patience
        self._queue: queue.Queue[Bucket | BaseException | None] = queue.Queue(maxsize=1)
        self._thread = threading.Thread(target=self._run, args=(receiver,), name="weight-feed", daemon=True)
        self._thread.start()

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        while (item := self._queue.get()) is not None:
            if isinstance(item, BaseException):
                raise RuntimeError("The weights broke off before their end.") from item
            yield from item

    def put(self, item: Bucket | BaseException | None) -> None:
        """Hands over a bucket, a failure or None for the end. Does nothing once the receiver has failed."""
        for _ in self._ticks():
            try:
                return self._queue.put(item, timeout=_TICK_SECONDS)
            except queue.Full:
                pass

    def join(self) -> None:
        for _ in self._ticks():
            self._thread.join(_TICK_SECONDS)

    def _run(self, receiver: Callable[[Weights], None]) -> None:
        try:
            receiver(self)
        except BaseException as error:
            self.error = self.error or error

    def _ticks(self) -> Iterator[None]:
        # Counted, not read from a clock: time during which this process was itself suspended is no stall.
        waited = 0.0
        while self.error is None and self._thread.is_alive():
            if waited > self._patience:
                self.error = TimeoutError(f"it took no weights for {self._patience:g} s")
                return
            yield
            waited += _TICK_SECONDS


def fan_out(
    weights: Weights, receivers: Sequence[Callable[[Weights], None]], *, dtype: torch.dtype | None, patience: float
) -> list[BaseException | None]:
    """Gives every receiver the weights, and returns how each failed, if it did.

    The pass runs to its end whatever happens to the receivers, because the other learner ranks are gathering with us.
    """
    feeds = [Feed(weights.shapes, receiver, patience) for receiver in receivers]
    end = None
    try:
        for bucket in buckets(weights, dtype):
            for feed in feeds:
                feed.put(bucket)
    except BaseException as error:
        end = error
        raise
    finally:
        for feed in feeds:
            feed.put(end)
        for feed in feeds:
            feed.join()
    return [feed.error for feed in feeds]
