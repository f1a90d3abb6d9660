"""A child process that signals to our process group do not reach, and of which nothing outlives us."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from olmo_rl.processes import keeper
from olmo_rl.processes.output import Output

# What torchrun tells a learner. A child that saw these would take itself for a rank, or use the learners' store.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "NUM_NODES")
_RANK_PREFIXES = ("LOCAL_RANK", "LOCAL_WORLD_", "GROUP_RANK", "GROUP_WORLD_", "ROLE_", "MASTER_", "TORCHELASTIC_")
_PACKAGE_ROOT = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Exit:
    """How a child ended."""

    status: int
    """In the shell's convention: 128 + N after signal N."""
    output: str = ""
    """The last lines that it printed."""

    def quoted_output(self) -> str:
        """To end an error message with. Empty if the child printed nothing."""
        if not self.output.strip():
            return ""
        return "\nIts output ended with:\n" + "\n".join(f"  | {line}" for line in self.output.splitlines())


class Child:
    """Runs `python -m module arguments`, in a session of its own, so that Ctrl-C leaves the run time to save.

    It has our environment and `variables`, and inherits the open `descriptors` under the same numbers. What it prints
    goes to the run's log file, or with `to_log=False` to standard error. When it ends, or we do, by `kill -9` too, all
    that it started is killed, and its scratch folder is removed.

        child = Child("json.tool", arguments=["missing.json"])
        while child.alive:
            time.sleep(0.1)
        print(child.end().status)
    """

    def __init__(
        self,
        module: str,
        *,
        arguments: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        to_log: bool = True,
    ) -> None:
        # Unix sockets go in the folder, and their paths must be short.
        parent_folder = None if len(tempfile.gettempdir()) < 16 else "/tmp"
        self.scratch = Path(tempfile.mkdtemp(prefix="olmo-rl-", dir=parent_folder))
        environment = _environment(variables or {})
        environment["OLMO_RL_COMMAND"] = "\n".join([module, *arguments])
        environment["OLMO_RL_SCRATCH"] = str(self.scratch)

        our_output, their_output = os.pipe()
        our_pid_pipe, their_pid_pipe = os.pipe()
        self._output = Output(our_output, to_log)
        self._pid_pipe = open(our_pid_pipe, "rb")  # noqa: SIM115
        self._pid: int | None = None
        self._exit: Exit | None = None
        self._ending = threading.Lock()
        inherited = [their_pid_pipe, *descriptors]
        try:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", keeper.__file__, str(os.getpid()), *map(str, inherited)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=inherited,
                start_new_session=True,
            )
        except OSError:
            self._pid_pipe.close()
            self.scratch.rmdir()
            raise
        finally:
            os.close(their_output)
            os.close(their_pid_pipe)

    @property
    def pid(self) -> int:
        """The module's process. Just after the start, this waits the moment that it takes to exist."""
        if self._pid is None:
            reported = b"" if self._pid_pipe.closed else self._pid_pipe.read()
            self._pid = int(reported or self._keeper.pid)
        return self._pid

    @property
    def alive(self) -> bool:
        # Not `poll`: until the keeper is reaped, no stranger can get its number, by which `end` finds the family.
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._exit is None and psutil.Process(self._keeper.pid).status() != psutil.STATUS_ZOMBIE
        return False

    @property
    def is_stopped(self) -> bool:
        """Whether it or a process of its own is, as by SIGSTOP. Unlike `pid`, this never waits."""
        with contextlib.suppress(psutil.NoSuchProcess):
            top = psutil.Process(self._keeper.pid)
            return any(each.status() == psutil.STATUS_STOPPED for each in [top, *top.children(recursive=True)])
        return False

    def kill(self) -> None:
        """Asks for its end, and does not wait. `end` must still follow."""
        if self._exit is None:
            with contextlib.suppress(OSError):
                os.kill(self._keeper.pid, signal.SIGTERM)

    def end(self) -> Exit:
        """Kills what is left of it, frozen or not, and returns once that has gone. Idempotent, from any thread."""
        with self._ending:
            if self._exit is None:
                keeper.end_family(self._keeper.pid, str(self.scratch))
                with contextlib.suppress(OSError):
                    os.kill(self._keeper.pid, signal.SIGKILL)
                # A keeper that was only just starting may have forked in between.
                keeper.end_family(self._keeper.pid, str(self.scratch))
                self._exit = Exit(keeper.shell_status(self._keeper.wait()), self._output.last_lines())
                self._pid_pipe.close()
            return self._exit


def scratch_folder() -> Path:
    """For the child: a private folder that goes when it does."""
    return Path(os.environ["OLMO_RL_SCRATCH"])


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    environment = {}
    for name, value in os.environ.items():
        if name not in _RANK_VARIABLES and not name.startswith(_RANK_PREFIXES):
            environment[name] = value
    environment.update(variables)
    # The child must find this copy of the package, installed or not.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), _PACKAGE_ROOT]))
    return environment
