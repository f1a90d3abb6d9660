"""Starting and stopping the server, on one process or on torchrun's."""

import contextlib
import dataclasses
import functools
import resource
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from olmo_rl.errors import UsageError
from olmo_rl.learner.shared_base import SharedBase
from olmo_rl.nn.fingerprint import weights_fingerprint
from olmo_rl.nn.hub import model_folder
from olmo_rl.run.loading_watch import watching_the_start
from olmo_rl.run.logs import logging_to
from olmo_rl.run.process import tune_cpu
from olmo_rl.serve.backend import Backend
from olmo_rl.serve.checkpoints import CheckpointStore
from olmo_rl.serve.config import ServeConfig
from olmo_rl.serve.dispatch import Dispatcher
from olmo_rl.serve.front import Front
from olmo_rl.serve.results import Results
from olmo_rl.serve.scratch import Scratch
from olmo_rl.serve.served_model import ServedModel
from olmo_rl.serve.sessions import Sessions
from olmo_rl.serve.turns import Turns
from olmo_rl.serve.worker import Worker
from olmo_rl.store.files import lock_folder


def serve(config: ServeConfig, key: str, on_ready: Callable[[str, str], None]) -> None:
    """Returns after SIGTERM or Ctrl-C. Rank 0 calls `on_ready` with the address and the model's name."""
    config.validate()
    folder = Path(config.save_folder).expanduser().resolve()
    with contextlib.ExitStack() as stack:
        start = stack.enter_context(watching_the_start(config.watchdog_seconds, "watchdog_seconds"))
        control, watchdog = start.control, start.watchdog
        if control.rank == 0:
            config.engine.check_installed()
            listener = stack.enter_context(_listen(config.host, config.port))
        served = ServedModel.describe(config)
        if control.rank == 0:
            stack.callback(lock_folder(folder, "server", "--save-folder").release)
            stack.enter_context(logging_to(folder / "serve.log", control.rank))
        tune_cpu(torch.get_num_threads())
        base = SharedBase(config.learner.replace(witness=False), config.model)

        watchdog.end_loading()
        asked_to_stop = stack.enter_context(_stop_signals())
        if control.rank != 0:
            Dispatcher(Worker(base, None), control, watchdog).follow()
            return

        tokenizer_folder = model_folder(config.model.source, weights=False)
        engine = config.engine_with_adapters()
        pool = engine.build(config.model.engine_config(), tokenizer_folder, max_length=served.context)
        dispatcher = Dispatcher(Worker(base, functools.partial(pool.publish, 0)), control, watchdog)
        backend = _backend(config, folder, served, base, Turns(dispatcher, pool, config.limits.adapters))
        stack.callback(backend.scratch.clear)
        front = Front(backend, pool, listener, key)
        watchdog.before_exit = front.stop
        front.start(lambda: on_ready(_address(listener), served.name))
        try:
            dispatcher.lead(lambda: asked_to_stop.is_set() or front.failure is not None)
        except BaseException as error:
            front.stop(f"The server has failed: {error}")
            raise
        front.stop("The server has stopped. Once it is back, go on from a checkpoint.")
        if front.failure is not None:
            raise front.failure


def _backend(config: ServeConfig, folder: Path, served: ServedModel, base: SharedBase, turns: Turns) -> Backend:
    limits = config.limits
    return Backend(
        model=served,
        origin=dataclasses.replace(base.origin, weights=weights_fingerprint(config.model.source)),
        limits=limits,
        turns=turns,
        store=CheckpointStore(folder),
        scratch=Scratch(folder / ".scratch", limits.scratch_gib * 2**30),
        results=Results(limits.silence_seconds),
        sessions=Sessions(limits),
    )


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once. Early clients wait in the backlog."""
    # Each sample that a client waits for holds a connection.
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None
    # Connections inherit it. Otherwise each answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """The first signal lets the call under way end. A second Ctrl-C does not wait."""
    asked = threading.Event()

    def ask(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    before = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
