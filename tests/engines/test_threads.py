import time

import psutil
import pytest
import torch

from olmo_rl.engines.embedded import threads
from tests.engines.waiting import asynchronous, until


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(threads._openmp("GOMP_parallel") is None, reason="needs GNU OpenMP")
@asynchronous
async def test_workers_outnumber_the_cores_only_while_others_use_them_and_results_stay_the_same(monkeypatch):
    cores, others = len(psutil.Process().cpu_affinity()), {"are busy": False}
    monkeypatch.setattr(threads, "_seconds_used_by_others", lambda _: time.monotonic() * 1e3 * others["are busy"])
    monkeypatch.setattr(threads, "_LOOK_SECONDS", 0.01)
    matrix, usual_threads = torch.randn(512, 512), torch.get_num_threads()
    torch.set_num_threads(2)
    watch = threads.CrowdingWatch(2)
    try:
        watch.start()
        product, before = matrix @ matrix, thread_ids()
        others["are busy"] = True
        await until(lambda: watch.is_crowded)
        added = thread_ids() - before
        assert len(added) == cores and torch.equal(matrix @ matrix, product)
        others["are busy"] = False
        await until(lambda: not watch.is_crowded and not added & thread_ids())
    finally:
        watch.stop()
        torch.set_num_threads(usual_threads)
        threads.release_cpu_threads()
