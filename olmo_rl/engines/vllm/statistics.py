"""vLLM's figures on its KV cache. When that is full, vLLM drops requests and computes them again, in silence."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from olmo_rl.engines.protocol import CacheUse


class CacheLogger(StatLoggerBase):
    """vLLM calls `record` after each of its steps."""

    def __init__(self) -> None:
        self._peak = 0.0
        self._preemptions = 0
        self._running = 0
        self._put_to_sleep = 0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats is not None:
            self._peak = max(self._peak, scheduler_stats.kv_cache_usage)
            self._running = scheduler_stats.num_running_reqs
        if iteration_stats is not None:
            by_sleep = min(self._put_to_sleep, iteration_stats.num_preempted_reqs)
            self._put_to_sleep -= by_sleep
            self._preemptions += iteration_stats.num_preempted_reqs - by_sleep

    def log_engine_initialized(self) -> None:
        """There is nothing to say."""

    def note_sleep(self) -> None:
        """Going to sleep pre-empts all running requests too, which says nothing about the cache's size."""
        self._put_to_sleep += self._running
        self._running = 0

    def take(self) -> CacheUse:
        use = CacheUse(self._peak, self._preemptions)
        self._peak, self._preemptions = 0.0, 0
        return use
