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


class _Feed:
    """Weights that arrive a bucket at a time, for a `receiver` that reads them on a thread of its own."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], receiver: Callable[[Weights], None]) -> None:
        self.shapes = shapes
        self.error: BaseException | None = None
        self._queue: queue.Queue[Bucket | BaseException | None] = queue.Queue(maxsize=1)
        self._thread = threading.Thread(target=self._run, args=(receiver,), name="weight-feed", daemon=True)
        self._thread.start()

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        while (item := self._queue.get()) is not None:
            if isinstance(item, BaseException):
                raise RuntimeError("The weights broke off before their end.") from item
            yield from item

    def offer(self, item: Bucket | BaseException | None, timeout: float) -> bool:
        """Hands over a bucket, a failure, or None for the end. False if the receiver is still busy with the last."""
        if not self.has_ended(0):
            try:
                self._queue.put(item, timeout=timeout)
            except queue.Full:
                return False
        return True

    def has_ended(self, timeout: float) -> bool:
        if self.error is None:
            self._thread.join(timeout)
        return self.error is not None or not self._thread.is_alive()

    def _run(self, receiver: Callable[[Weights], None]) -> None:
        try:
            receiver(self)
        except BaseException as error:
            self.error = self.error or error


def fan_out(
    weights: Weights,
    receivers: Sequence[Callable[[Weights], None]],
    *,
    dtype: torch.dtype | None,
    patience: Callable[[], float],
) -> list[BaseException | None]:
    """Gives every receiver the weights, and returns how each failed, if it did. `patience` gives a limit in seconds.

    The pass runs to its end whatever happens to the receivers, because the other learner ranks are gathering with us.
    """
    feeds = [_Feed(weights.shapes, receiver) for receiver in receivers]

    def hand_to_all(item: Bucket | BaseException | None) -> None:
        _wait_for_all(feeds, lambda feed, timeout: feed.offer(item, timeout), patience)

    failure = None
    try:
        for bucket in buckets(weights, dtype):
            hand_to_all(bucket)
    except BaseException as error:
        failure = error
        raise
    finally:
        hand_to_all(failure)
        _wait_for_all(feeds, _Feed.has_ended, patience)
    return [feed.error for feed in feeds]


def _wait_for_all(feeds: list[_Feed], attempt: Callable[[_Feed, float], bool], patience: Callable[[], float]) -> None:
    """Repeats `attempt` until it has succeeded once for each. Engines that freeze together cost one wait."""
    # Counted, not read from a clock: time during which this process was itself suspended is no stall.
    waited = 0.0
    while feeds := [feed for feed in feeds if not attempt(feed, 0)]:
        if waited > patience():
            for feed in feeds:
                feed.error = TimeoutError(f"it took no weights for {patience():g} s")
        elif attempt(feeds[0], _TICK_SECONDS):
            del feeds[0]
        else:
            waited += _TICK_SECONDS
