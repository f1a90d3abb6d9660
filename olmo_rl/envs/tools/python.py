"""The built-in `python` tool's side in a worker process."""

import queue

from olmo_rl.sandbox.fork_server import SandboxError
from olmo_rl.sandbox.runner import Sandbox
from olmo_rl.sandbox.watch import Limits

_idle_sandboxes: queue.SimpleQueue[Sandbox] = queue.SimpleQueue()


class ProgramError(Exception):
    """Its message is what the program printed, and how it ended."""


def python(code: str) -> str:
    """Runs a Python program and returns what it prints. Each call starts anew, with no network or earlier variables.

    Args:
        code: The program. Use print() to see a value.
    """
    return run_program(code, Limits(), unconfined=False)


def run_program(code: str, limits: Limits, unconfined: bool) -> str:
    try:
        try:
            sandbox = _idle_sandboxes.get_nowait()
        except queue.Empty:
            sandbox = Sandbox(unconfined=unconfined)
        run = sandbox.run(code, limits=limits)
    except SandboxError as error:
        raise ConnectionError(error) from error  # It is not the program's fault, so the sample is masked.
    _idle_sandboxes.put(sandbox)
    if run.ok:
        return run.stdout
    ending = f"It exceeded its limit of {run.exceeded}." if run.exceeded else ""
    raise ProgramError(f"{run.stdout}{run.stderr}{ending}".strip() or f"It ended with status {run.status}.")
