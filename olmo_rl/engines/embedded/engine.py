"""The embedded engine's face to the event loop. One worker thread owns all state, and takes commands between steps."""

import asyncio
import contextlib
import logging
import queue
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from olmo_rl.engines.checks import check_request, check_weights, checked_tensors, starting_completions
from olmo_rl.engines.embedded.adapters import Adapter
from olmo_rl.engines.embedded.cache import PAGE, PagedCache, bytes_per_token, pages_for
from olmo_rl.engines.embedded.model import Model
from olmo_rl.engines.embedded.rows import Job
from olmo_rl.engines.embedded.scheduler import Scheduler
from olmo_rl.engines.embedded.stops import StopStrings
from olmo_rl.engines.embedded.threads import CrowdingWatch, release_cpu_threads
from olmo_rl.engines.protocol import CacheUse, Request
from olmo_rl.engines.top_tokens import TopTokenLog
from olmo_rl.engines.updates.adapters import adapter_shapes
from olmo_rl.errors import RunError, UsageError
from olmo_rl.nn.peft_folder import read_adapter
from olmo_rl.types import Completion, Weights

log = logging.getLogger(__name__)

CACHED_ADAPTERS = 8


class TorchEngine:
    """An `Engine` in this process, on a CPU or a CUDA device.

    Requests that are submitted in the same order while it is paused and idle give bit-identical results after
    `resume`, whatever it served before. After a failure `partials` still answers, and other calls raise `RunError`.

    `max_sequences` samples run at once. `max_length` bounds a prompt with its completion, by default at the model's
    own limit. The cache holds `cache_tokens`, by default as many as could be needed, within a quarter of the device's
    memory. `threads` is the worker's number of CPU threads, by default that of the thread that makes the engine.
    """

    def __init__(
        self,
        hf_config: Any,
        tokenizer_folder: Path,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        max_sequences: int = 256,
        threads: int | None = None,
        max_length: int | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        sizes = {"max_sequences": max_sequences, "threads": threads, "max_length": max_length}
        for name, size in {**sizes, "cache_tokens": cache_tokens}.items():
            if size is not None and size < 1:
                raise UsageError(f"The engine's {name} is {size}, and must be at least 1.")
        self._config, self._tokenizer_folder = hf_config, tokenizer_folder
        self._dtype, self._device, self._max_sequences = dtype, torch.device(device), max_sequences
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())  # Another thread would take device 0.
        self._threads = threads or torch.get_num_threads()
        length = max_length or hf_config.max_position_embeddings
        if cache_tokens is None:
            affordable = affordable_tokens(hf_config, dtype, self._device)
            cache_tokens = min(max_sequences * (length + 3 * PAGE), affordable)
        self._pages = pages_for(cache_tokens)
        self._max_length = min(length, self._pages * PAGE)

        self._commands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._work, name="olmo-rl-engine", daemon=True)
        self._ended: BaseException | None = RunError("it was not started")
        self._lock = threading.Lock()
        """Keeps a command from being queued after the worker has failed the last one."""
        self._open: dict[str, Job] = {}
        self._scheduler: Scheduler
        self._built = self._paused = False
        self._adapters = weakref.WeakValueDictionary[str, Adapter]()
        """By folder. One stays while a request uses it, or while it is among the last that were read."""
        self._last_adapters = deque[Adapter](maxlen=CACHED_ADAPTERS)
        self._reading_adapter = asyncio.Lock()

    async def start(self) -> None:
        self._ended = None
        self._worker.start()
        await self._ask(self._build)

    async def generate(self, request: Request) -> tuple[Completion, ...]:
        check_request(request, vocab_size=self._config.vocab_size, max_length=self._max_length)
        adapter = None
        if request.adapter is not None and self._ended is None:
            async with self._reading_adapter:  # Requests that come together then share one copy.
                adapter = self._adapters.get(request.adapter)
                if adapter is None:
                    adapter = await asyncio.to_thread(self._load_adapter, request.adapter)
                    self._adapters[request.adapter] = adapter
                    self._last_adapters.append(adapter)
        if self._ended is not None:
            raise self._failure()
        if request.id in self._open:
            raise UsageError(f"Request '{request.id}' is already running: give each request its own id.")
        completions = starting_completions(request)
        job = Job(request, completions, [index for index, part in enumerate(completions) if not part.finish])
        job.adapter, job.top_tokens = adapter, TopTokenLog(len(completions)) if request.top_logprobs else None
        job.result.set_running_or_notify_cancel()  # From here on, only the worker settles it.
        self._open[request.id] = job
        try:
            await self._ask(lambda: self._scheduler.submit(job))
            return await asyncio.wrap_future(job.result)
        except asyncio.CancelledError:
            self._post(lambda: self._scheduler.abort(job))
            raise
        finally:
            if self._ended is None:
                del self._open[request.id]

    async def partials(self) -> dict[str, tuple[Completion, ...]]:
        with contextlib.suppress(RunError):  # A worker that ends saves them first.
            await self._ask(lambda: self._scheduler.save_partials())
        return {name: tuple(job.completions) for name, job in self._open.items()}

    async def pause(self) -> None:
        await self._ask(lambda: setattr(self, "_paused", True))

    async def resume(self) -> None:
        await self._ask(lambda: setattr(self, "_paused", False))

    async def tokens_generated(self) -> int:
        return await self._ask(lambda: self._scheduler.tokens_generated)

    async def cache_use(self) -> CacheUse:
        return await self._ask(lambda: self._scheduler.take_cache_use())

    def publish(self, version: int, weights: Weights) -> None:
        check_weights(weights.shapes, self._config)
        model: Future[Model] = Future()
        copied: Future[None] = Future()

        def stand_still() -> None:
            self._scheduler.model.expect(weights.shapes)
            model.set_result(self._scheduler.model)
            copied.result()  # Half an update is no model at all: if the copy fails, so does the engine.
            self._scheduler.weights_changed(version)

        done = self._post(stand_still)
        try:
            wait([model, done], return_when=FIRST_COMPLETED)
            if not model.done():
                done.result()
            for name, tensor in checked_tensors(weights, self._config):
                model.result().load(name, tensor)
        except BaseException as error:
            copied.set_exception(RunError(f"a weight update failed: {error!r}"))
            raise
        copied.set_result(None)
        release_cpu_threads()
        done.result()

    async def close(self) -> None:
        if self._worker.is_alive():
            self._post(_close)
            await asyncio.to_thread(self._worker.join)
        self._last_adapters.clear()

    def _load_adapter(self, folder: str) -> Adapter:
        model = self._scheduler.model
        tensors, scale = read_adapter(Path(folder))
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if shapes != adapter_shapes(shapes, model.architecture.shapes() | {"lm_head.weight": tuple(model.head.shape)}):
            raise UsageError(f"The adapter in {folder} does not fit the engine's model.")
        adapter = model.adapter_from(tensors, scale)
        release_cpu_threads()
        return adapter

    def _post(self, command: Callable[[], Any]) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            if self._ended is None:
                self._commands.put((command, done))
            else:
                done.set_exception(self._failure())
        return done

    async def _ask(self, command: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._post(command))

    def _failure(self) -> BaseException:
        if isinstance(self._ended, UsageError) and not self._built:
            return self._ended
        kind = "" if isinstance(self._ended, RunError) else f"{type(self._ended).__name__}: "
        failure = RunError(f"The embedded engine is not running: {kind}{self._ended}")
        failure.__cause__ = self._ended
        return failure

    def _build(self) -> None:
        # A thread takes its count from a global default on first use, so settle that before choosing another.
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        # numpy measures a type once in a process. Once denormals are flushed, it would warn, and keep a wrong limit.
        for dtype in (np.float32, np.float64):
            np.finfo(dtype)
        torch.set_flush_denormal(True)
        model = Model(self._config, self._dtype, self._device)
        cache = PagedCache(self._config, self._pages, self._dtype, self._device)
        stops = StopStrings(self._tokenizer_folder, self._config.vocab_size)
        self._scheduler = Scheduler(model, cache, stops, self._max_sequences)
        self._built = True

    def _work(self) -> None:
        unanswered: list[Future[Any]] = []
        # It serves the whole process, and so also a learner that takes turns with us.
        crowding = CrowdingWatch(self._threads)
        if self._device.type == "cpu":
            crowding.start()
        try:
            while True:
                while self._has_work() and self._commands.empty():
                    with torch.inference_mode():
                        self._scheduler.step()
                if not self._has_work():
                    release_cpu_threads()
                command, done = self._commands.get()
                unanswered = [done]
                done.set_result(command())
                unanswered = []
        except BaseException as error:
            crowding.stop()
            if not isinstance(error, RunError | UsageError):
                log.exception("The embedded engine failed")
            try:
                if self._built:
                    unanswered += [job.result for job in self._scheduler.jobs]
                    self._scheduler.save_partials()
                    del self._scheduler
            finally:
                traceback.clear_frames(error.__traceback__)  # They would keep the weights and the cache alive.
                with self._lock:
                    self._ended = error
                while not self._commands.empty():
                    unanswered.append(self._commands.get()[1])
                for future in unanswered:
                    future.set_exception(self._failure())

    def _has_work(self) -> bool:
        return self._built and not self._paused and bool(self._scheduler.jobs) and self._scheduler.version is not None


def _close() -> None:
    raise RunError("it was closed")


def affordable_tokens(hf_config: Any, dtype: torch.dtype, device: torch.device) -> int:
    """The most that an engine's cache holds by default."""
    return _total_memory(device) // 4 // bytes_per_token(hf_config, dtype)


def _total_memory(device: torch.device) -> int:
    """Not the free memory: the cache's size must be the same at every start, or results would differ."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
