"""What a confined child does: it runs a script, or serves a program's functions, or runs the tests that call them."""

import atexit
import builtins
import gc
import importlib
import marshal
import os
import socket
import sys
from types import CodeType, ModuleType
from typing import Any

from olmo_rl.sandbox.bridge import TEST_MODULE, Bridge
from olmo_rl.sandbox.channel import Channel

FILE_NAME = "solution.py"
PASSED, FAILED = b"+", b"-"
_WORK = 3
_RECURSION_LIMIT = 50_000
"""Contest problems expect deep recursion to work."""
_MODULES = {name: name for name in ("math", "cmath", "numpy", "collections", "itertools", "json", "re")} | {
    "np": "numpy"
}
"""A test that relies on the program to import one of these gets the real one."""


def run_script() -> int:
    """As `python solution.py` would, but for the interpreter's own shutdown, which takes longer than most tests."""
    source = Channel(_WORK).receive()
    os.close(_WORK)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    namespace = _new_module("__main__")
    status = 0
    try:
        exec(compile(source, FILE_NAME, "exec"), namespace)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = (stop.code or 0) & 0xFF
        else:
            print(stop.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        assert error.__traceback__ is not None
        error.__traceback__ = error.__traceback__.tb_next  # Without this frame.
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()  # Waits for its threads.
    atexit._run_exitfuncs()
    _flush()
    namespace.clear()  # Files that it left open write their buffers now.
    gc.collect()
    return status


def serve_program() -> int:
    """Loads a program as a module, so that its `__main__` block does not run, and answers one test's calls."""

    def load(code: bytes, names: list[str]) -> list[Any]:
        namespace = _new_module("solution")
        exec(marshal.loads(code), namespace)
        return [[name, namespace[name]] for name in names if name in namespace]

    bridge = Bridge(Channel(_WORK), guards_secrets=False)
    bridge.operations["load"] = load
    bridge.serve()
    return 0


def check_program() -> int:
    """Runs each test that it is asked for, against the fresh process whose socket comes with the request."""
    source, tests = Channel(_WORK).receive()
    control = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, _WORK)
    try:
        program = marshal.dumps(compile(source, FILE_NAME, "exec"))
    except Exception:
        program = None
    while True:
        number, descriptors, _, _ = socket.recv_fds(control, 4, 1)
        if not number:
            return 0
        passed = program is not None and _passes(tests[int.from_bytes(number, "little")], program, descriptors[0])
        os.close(descriptors[0])
        control.send(PASSED if passed else FAILED)


ROLES = (run_script, serve_program, check_program)


def _passes(test: str, program: bytes, descriptor: int) -> bool:
    bridge = Bridge(Channel(descriptor), guards_secrets=True)
    try:
        code = compile(test, "test.py", "exec")
        names = {name for name in _names_in(code) if not name.startswith("__")}
        defined = dict(bridge.request("load", [program, sorted(names)], {}))
        if "random" in names:  # The same inputs each time, and so the same reward.
            importlib.import_module("random").seed(0)
        exec(code, _new_module(TEST_MODULE) | _trusted(defined, names))
    except BaseException:
        return False
    return not bridge.is_broken


def _trusted(defined: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """The program's names as the test gets them. It may not bring its own `abs`, `sorted` or `math`."""
    modules, own, shadowing = {}, {}, {}
    for name in names.intersection(defined):
        if name in _MODULES:
            modules[name] = importlib.import_module(_MODULES[name])
        elif hasattr(builtins, name):
            shadowing[name] = defined[name]
        else:
            own[name] = defined[name]
    # If the test uses nothing else of the program, then the function under test is one that is named `sum`, say.
    return modules | (own or shadowing)


def _names_in(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = FILE_NAME
    return vars(module)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, ValueError):  # The program closed or replaced it.
            continue
