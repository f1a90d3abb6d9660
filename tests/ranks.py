"""Real processes under a timeout. They fork from a server that has done the slow imports, so they start at once."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "olmo_core.train",
        "olmo_rl.run.start",
        "olmo_core.nn.hf",
        "transformers.models.auto.modeling_auto",
        "transformers.modeling_utils",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environment(rank, world_size, port):
    """What torchrun would set."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "NUM_NODES": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def _rank_main(environment, function, args, result_file):
    os.environ.update(environment)
    try:
        from olmo_core.distributed.utils import init_distributed

        init_distributed(backend="gloo")
        outcome = (True, function(*args))
    except BaseException:
        outcome = (False, traceback.format_exc())
    result_file.write_bytes(pickle.dumps(outcome))
    if outcome[0]:
        import torch.distributed as dist

        if dist.is_initialized():
            dist.barrier()
    os._exit(0 if outcome[0] else 1)


def run_ranks(function, world_size, *args, timeout=120):
    """Calls a module-level function on every rank of a new gloo group, and returns the results by rank.

    Raises TimeoutError on a hang, and AssertionError with the traceback when a rank raises.
    """
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        processes = [
            CONTEXT.Process(
                target=_rank_main, args=(os.environ | rank_environment(rank, world_size, port), function, args, file)
            )
            for rank, file in enumerate(files)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} still ran after {timeout} s")
                time.sleep(0.05)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (False, "no result") for file in files]
    failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]
