"""Ends a run that is stuck or has lost a rank, and says why.

Ranks post their progress, and the first failure, in the job's TCP store, which needs no collective. The main thread
may be blocked for ever in C code, so the last resort is to end the process from the watchdog's thread.
"""

import faulthandler
import json
import os
import re
import sys
import threading
import time
import traceback
import uuid
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.errors import RunError, UsageError

SILENCE_SECONDS = 35.0
"""A rank that has not posted for this long is dead or frozen."""
GRACE_SECONDS = 8.0
"""How long the main thread has to end in good order, once a failure is known."""
TICK_SECONDS = 0.5
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


class Watchdog:
    def __init__(self, control: ControlGroup, timeout: float) -> None:
        self._control = control
        self._timeout = timeout
        self._marks, self.phase, self._since = 0, "starting", time.monotonic()
        self._peers: dict[int, tuple[list, float]] = {}  # Each rank's last post, and when it changed.
        self._cause: str | None = None
        self._stopped = threading.Event()
        self._store: dist.Store | None = None

    def start(self) -> None:
        """All ranks call it together."""
        self.mark("starting")
        if self._control.size > 1:
            prefix = self._control.broadcast(f"olmo_rl/{uuid.uuid4().hex}")
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(seconds=5)))
            self._peers = {rank: ([0, 0, "starting"], time.monotonic()) for rank in range(self._control.size)}
            # Apart from the judge, because a frozen store blocks its callers.
            threading.Thread(target=self._exchange, name="watchdog-store", daemon=True).start()
        threading.Thread(target=self._judge, name="watchdog", daemon=True).start()

    def mark(self, phase: str) -> None:
        """Records progress. All ranks pass the same marks, so the one with the fewest is the one holding them up."""
        self._marks, self.phase, self._since = self._marks + 1, phase, time.monotonic()

    def stop(self) -> None:
        self._stopped.set()

    def report(self, error: BaseException) -> str | None:
        """Tells the other ranks of this one's error. Returns an earlier failure elsewhere, which is then the cause."""
        is_explained = isinstance(error, UsageError | RunError)
        text = str(error) if is_explained else "".join(traceback.format_exception(error)).rstrip()
        own = f"Rank {self._control.rank} failed while {self.phase}: {text}"
        if not is_explained and self._peers and _LOST_PEER.search(str(error)):
            own = self._name_the_dead() or own
            tell_torchrun(first := self._post_cause(own))
            return first
        first = self._post_cause(own)
        if self._peers:
            time.sleep(3 * TICK_SECONDS)  # The store may live in this process: let the others read it first.
        tell_torchrun(first)
        return None if first == own else first

    def _name_the_dead(self) -> str | None:
        """A broken connection says only that some peer is gone. Its posts have stopped; those of the rest go on."""
        broke_at = time.monotonic() + 2 * TICK_SECONDS
        time.sleep(6 * TICK_SECONDS)
        for rank, ((_, _, phase), seen) in self._peers.items():
            if seen < broke_at and rank != self._control.rank:
                return f"Rank {rank} died while {phase}."
        return None

    def _post_cause(self, cause: str) -> str:
        try:
            return self._store.compare_set("cause", "", cause).decode() if self._store else cause
        except dist.DistError:
            return self._cause or cause

    def _exchange(self) -> None:
        assert self._store is not None
        keys, beats = [str(rank) for rank in self._peers], 0
        while not self._stopped.wait(TICK_SECONDS):
            beats += 1
            try:
                self._store.set(str(self._control.rank), json.dumps([beats, self._marks, self.phase]))
                if self._store.check(["cause"]):
                    self._cause = self._store.get("cause").decode()
                for rank, post in enumerate(map(json.loads, self._store.multi_get(keys))):
                    if post != self._peers[rank][0]:
                        self._peers[rank] = (post, time.monotonic())
            except dist.DistError:
                continue  # The silence of the other ranks will be noticed.

    def _judge(self) -> None:
        last_tick = awake_since = time.monotonic()
        while not self._stopped.wait(TICK_SECONDS):
            now = time.monotonic()
            if now - last_tick > GRACE_SECONDS:
                awake_since = now  # This process was suspended, as by Ctrl-Z: that time is nobody's fault.
            last_tick = now
            if finding := self._diagnose(now, awake_since):
                faulthandler.dump_traceback(sys.__stderr__ or 2, all_threads=True)
                self._cause = finding
                threading.Thread(target=self._post_cause, args=(finding,), daemon=True).start()
                time.sleep(4 * TICK_SECONDS)  # For the others to dump their stacks too.
                self._exit(self._cause)
            if self._cause and not self._stopped.wait(GRACE_SECONDS):
                self._exit(self._cause)

    def _diagnose(self, now: float, awake_since: float) -> str | None:
        for rank, ((_, _, phase), seen) in self._peers.items():
            if rank != self._control.rank and now - max(seen, awake_since) > SILENCE_SECONDS:
                return f"Rank {rank} died or froze while {phase}: no sign of life for {SILENCE_SECONDS:.0f} s."
        if now - max(self._since, awake_since) > self._timeout:
            progress = [(marks, rank, phase) for rank, ((_, marks, phase), _) in self._peers.items()]
            _, rank, phase = min(progress, default=(0, 0, self.phase))
            return (
                f"Rank {rank} is stuck while {phase}: no progress for {self._timeout:g} s. Stacks are above. "
                "If it is only slow, raise train_module.watchdog_seconds."
            )
        return None

    def _exit(self, cause: str) -> None:
        tell_torchrun(cause)
        os.write(2, f"olmo-rl: error: {cause}\n".encode(errors="replace"))
        os._exit(1)


def tell_torchrun(cause: str) -> None:
    """torchrun prints last, and ends with what its first failed worker recorded."""
    if os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            raise RunError(cause) from None
        except RunError as error:
            get_error_handler().record_exception(error)
