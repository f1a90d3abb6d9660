"""Ends a run that is stuck or has lost a rank, and says why.

Ranks post their progress, and the first failure, in the job's TCP store, which needs no collective. The main thread
may be blocked for ever in C code, so the last resort is to end the process from the watchdog's thread.
"""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.errors import RunError, UsageError

log = logging.getLogger(__name__)

SILENCE_SECONDS = 35.0
"""A rank that has not posted for this long is dead or frozen."""
GRACE_SECONDS = 8.0
"""How long the main thread has to end in good order, once a failure is known."""
TICK_SECONDS = 0.5
TRAINING_SETTING = "train_module.watchdog_seconds"
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")
_CLOSED_STORE = re.compile("Connection was likely closed|Connection reset by peer|Broken pipe")
_IDLE_BYTES = 4096
"""A tick with no more reading and writing than this has done nothing but keep watch."""
_LAUNCHER_PID = os.getppid()


class _Post(NamedTuple):
    """What a rank tells the others, twice a second and at each new phase."""

    beats: int = 0
    marks: int = 0
    phase: str = "starting"
    transfers: int = 0
    """How often it was seen reading or writing data, where that counts as progress."""


class _Peer(NamedTuple):
    post: _Post
    heard_at: float


class Watchdog:
    """Watches from `start` to `stop`. No phase between two calls of `mark` may take longer than `timeout` seconds.

    With `loading`, time counts only while no rank reads or writes data, since a download may take hours. With no
    `control`, the ranks have not met yet, and it watches this process alone.
    """

    def __init__(
        self,
        control: ControlGroup | None,
        timeout: float,
        *,
        loading: bool = False,
        setting: str = TRAINING_SETTING,
    ) -> None:
        """`setting` is where the user gave the `timeout`."""
        self._setting = setting
        self.phase = "starting"
        self.before_exit: Callable[[str], None] = lambda cause: None
        """Gets the cause when the watchdog ends the process, and has a few seconds."""
        self._control = control
        self._rank = int(os.environ.get("RANK", 0)) if control is None else control.rank
        self._timeout = max(timeout, SILENCE_SECONDS) if loading else timeout
        self._loading = loading
        self._marks = 0
        self._transfers = 0
        self._bytes_moved = 0
        self._progressed_at = time.monotonic()
        self._peers: dict[int, _Peer] = {}
        self._cause: str | None = None
        self._stopped = threading.Event()
        self._has_news = threading.Event()
        self._store: dist.Store | None = None
        self._store_is_gone = False
        self._torchrun_is_gone = False

    def start(self, phase: str = "starting") -> None:
        """All ranks call it together."""
        self.mark(phase)
        # Apart from the exchange, because a frozen store blocks its callers.
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        if self._control is not None and self._control.size > 1:
            prefix = self._control.broadcast(f"olmo_rl/{uuid.uuid4().hex}")
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(seconds=5)))
            self._peers = {rank: _Peer(_Post(phase=phase), time.monotonic()) for rank in range(self._control.size)}
            threading.Thread(target=self._exchange_posts, name="watchdog-store", daemon=True).start()

    def mark(self, phase: str) -> None:
        """Records progress. All ranks pass the same marks, so the one with the fewest is the one holding them up."""
        self._marks += 1
        self._progressed_at = time.monotonic()
        if phase != self.phase:
            self.phase = phase
            self._has_news.set()  # Posted at once, so that a rank that dies in a short phase is blamed on that one.

    def end_loading(self) -> None:
        """From here on, only a `mark` counts as progress."""
        self._loading = False

    def stop(self) -> None:
        self._stopped.set()
        self._has_news.set()

    def report(self, error: BaseException) -> str | None:
        """Tells the other ranks of this one's error. Returns an earlier failure elsewhere, which is then the cause."""
        is_explained = isinstance(error, UsageError | RunError)
        text = str(error) if is_explained else "".join(traceback.format_exception(error)).rstrip()
        own = f"Rank {self._rank} failed while {self.phase}: {text}"
        if not is_explained and self._peers and _LOST_PEER.search(str(error)):
            first = self._post_cause(self._name_the_dead() or own)
            tell_torchrun(first)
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
        for rank, peer in self._peers.items():
            if peer.heard_at < broke_at and rank != self._rank:
                return f"Rank {rank} died while {peer.post.phase}."
        return None

    def _post_cause(self, cause: str) -> str:
        """Returns the first cause that any rank posted."""
        if self._store is None:
            return cause
        try:
            return self._store.compare_set("cause", "", cause).decode()
        except dist.DistError:
            return self._cause or cause

    def _exchange_posts(self) -> None:
        assert self._store is not None
        keys = [str(rank) for rank in self._peers]
        beats = 0
        while not self._stopped.is_set():
            beats += 1
            self._has_news.clear()
            try:
                post = _Post(beats, self._marks, self.phase, self._transfers)
                self._store.set(str(self._rank), json.dumps(post))
                if self._store.check(["cause"]):
                    self._cause = self._store.get("cause").decode()
                if beats == 1:
                    for key in keys:  # Or reading would wait for a rank that never posts.
                        self._store.compare_set(key, "", json.dumps(self._peers[int(key)].post))
                for rank, text in enumerate(self._store.multi_get(keys)):
                    self._hear(rank, _Post(*json.loads(text)))
            except dist.DistError as error:
                if _CLOSED_STORE.search(str(error)):
                    # If the store was rank 0's, its silence will be noticed. If torchrun's, no rank is to blame.
                    self._store_is_gone = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
                    return
            self._has_news.wait(TICK_SECONDS)

    def _hear(self, rank: int, post: _Post) -> None:
        before = self._peers[rank].post
        if post != before:
            self._peers[rank] = _Peer(post, time.monotonic())
        if post.transfers != before.transfers:
            self._progressed_at = time.monotonic()  # This rank may be waiting for that one's download.

    def _watch(self) -> None:
        last_tick = awake_since = time.monotonic()
        while not self._stopped.wait(TICK_SECONDS):
            now = time.monotonic()
            if now - last_tick > GRACE_SECONDS:
                awake_since = now  # This process was suspended, as by Ctrl-Z: that time is nobody's fault.
            last_tick = now
            if self._loading and self._has_moved_data():
                self._transfers += 1
                self._progressed_at = now
            self._stop_if_torchrun_is_gone()
            if finding := self._find_silent_rank(now, awake_since) or self._find_stuck_rank(now, awake_since):
                faulthandler.dump_traceback(sys.__stderr__ or 2, all_threads=True)
                self._cause = finding
                threading.Thread(target=self._post_cause, args=(finding,), daemon=True).start()
                time.sleep(4 * TICK_SECONDS)  # For the others to dump their stacks too.
                self._exit(self._cause)
            if self._cause and not self._stopped.wait(GRACE_SECONDS):
                self._exit(self._cause)

    def _has_moved_data(self) -> bool:
        if sys.platform != "linux":
            return True  # There is no telling, and a slow download must not be ended.
        counters = psutil.Process().io_counters()
        before, self._bytes_moved = self._bytes_moved, counters.read_chars + counters.write_chars + counters.read_bytes
        return self._bytes_moved - before > _IDLE_BYTES

    def _stop_if_torchrun_is_gone(self) -> None:
        """Nobody is left to pass on a signal or to read the exit status, so the run saves and stops."""
        is_orphan = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _LAUNCHER_PID
        if (is_orphan or self._store_is_gone) and not self._torchrun_is_gone:
            self._torchrun_is_gone = True
            log.warning("torchrun is gone, so the run stops as it would on SIGTERM.")
            os.kill(os.getpid(), signal.SIGTERM)

    def _find_silent_rank(self, now: float, awake_since: float) -> str | None:
        if self._store_is_gone:
            return None
        for rank, peer in self._peers.items():
            if rank != self._rank and now - max(peer.heard_at, awake_since) > SILENCE_SECONDS:
                phase = peer.post.phase
                return f"Rank {rank} died or froze while {phase}: no sign of life for {SILENCE_SECONDS:.0f} s."
        return None

    def _find_stuck_rank(self, now: float, awake_since: float) -> str | None:
        if now - max(self._progressed_at, awake_since) <= self._timeout:
            return None
        rank, phase = self._rank, self.phase
        if self._peers:
            rank = min(self._peers, key=lambda rank: self._peers[rank].post.marks)
            phase = self._peers[rank].post.phase
        return (
            f"Rank {rank} is stuck while {phase}: no progress for {self._timeout:g} s. Stacks are above. "
            f"If it is only slow, raise {self._setting}."
        )

    def _exit(self, cause: str) -> None:
        try:
            # On a thread of its own, because a stalled disk may be the very cause.
            last_words = threading.Thread(target=self.before_exit, args=(cause,), daemon=True)
            last_words.start()
            last_words.join(4 * TICK_SECONDS)
            tell_torchrun(cause)
            os.write(2, f"olmo-rl: error: {cause}\n".encode(errors="replace"))
        finally:
            os._exit(1)  # Also when the terminal or the disk is gone.


def tell_torchrun(cause: str) -> None:
    """torchrun prints last, and ends with what its first failed worker recorded."""
    if os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            raise RunError(cause) from None
        except RunError as error:
            get_error_handler().record_exception(error)
