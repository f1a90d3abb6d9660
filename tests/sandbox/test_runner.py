"""The programs here are harmless. They aim only at files, listeners and processes that the test itself set up."""

import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from olmo_rl.errors import UsageError
from olmo_rl.sandbox import fork_server
from olmo_rl.sandbox.fork_server import SandboxError
from olmo_rl.sandbox.runner import Sandbox
from olmo_rl.sandbox.watch import Limits
from tests.rewards.test_scorer import eventually, is_running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux confines programs")
BRIEF = Limits(cpu_seconds=0.2)


@pytest.fixture(scope="module")
def sandbox():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MADE_UP_TOKEN", "not-for-programs")
        with Sandbox() as sandbox:
            yield sandbox


@pytest.fixture(scope="module")
def unconfined():
    """The control: it shows that a refusal comes from the layer, and not from a mistake in the test's program."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fork_server, "_setup", without_seccomp())
        sandbox = Sandbox(unconfined=True)
    with sandbox:
        yield sandbox


def without_seccomp():
    setup = fork_server._setup() | {"filters": []}
    return lambda: setup


def is_refused(sandbox, program):
    run = sandbox.run(program)
    return run.status == 1 and "PermissionError" in run.stderr


def passes(sandbox, program, *tests, limits=Limits()):  # noqa: B008
    return [outcome.passed for outcome in sandbox.run_tests(program, tests, limits)]


@pytest.mark.parametrize(
    "program, stdout, status",
    [
        ("import sys\nprint(input(), sys.stdin.read().split())", "1 ['é', '3']\n", 0),
        ("out = open(1, 'w')\nout.write(open(0).readline())", "1\n", 0),
        ("import atexit\natexit.register(print, 'last')\nprint(__name__)\nexit(3)", "__main__\nlast\n", 3),
        ("import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.1), print(7))).start()", "7\n", 0),
        ("import asyncio\nprint(asyncio.run(asyncio.sleep(0, 5)))", "5\n", 0),
        ("import functools\nf = functools.cache(lambda n: n and 1 + f(n - 1))\nprint(f(9000))", "9000\n", 0),
        ("import numpy\nprint(numpy.arange(4).sum())", "6\n", 0),
        ("import tempfile\nwith tempfile.TemporaryFile() as f: print(f.write(b'ab'))", "2\n", 0),
        ("print(1)\nraise KeyError", "1\n", 1),
        ("print(1", "", 1),
        ("bytearray(2 << 30)", "", 1),
    ],
)
def test_a_script_behaves_as_under_python(sandbox, program, stdout, status):
    run = sandbox.run(program, "1\né 3\n")
    assert (run.stdout, run.status, run.exceeded) == (stdout, status, None), run.stderr


def test_more_than_a_pipe_holds_goes_both_ways(sandbox):
    text = "0123456789\n" * 50_000
    assert sandbox.run("import sys\nfor line in sys.stdin: print(line, end='')\n#" + "x" * 99_999, text).stdout == text
    assert sandbox.run("print(1)", text).ok


def test_files_outside_stay_unread_and_unchanged(sandbox, tmp_path):
    file = tmp_path / "expected.txt"
    file.write_text("42")
    before = file.stat()
    for action in (
        "open(p).read()",
        "open(p, 'a')",
        "open(p + '.new', 'w')",
        "os.listdir(os.path.dirname(p))",
        "os.remove(p)",
        "os.rename(p, 'mine')",
        "os.link(p, 'mine')",
        "os.truncate(p, 0)",
        "os.chmod(p, 0o600)",
        "os.utime(p, (0, 0))",
    ):
        assert is_refused(sandbox, f"import os\np = {str(file)!r}\n{action}"), action
    assert os.listdir(tmp_path) == ["expected.txt"] and file.stat().st_ctime_ns == before.st_ctime_ns


def test_no_listener_is_reached(sandbox, unconfined, tmp_path):
    for family, kind, address in [
        ("AF_INET", "SOCK_STREAM", ("127.0.0.1", 0)),
        ("AF_INET", "SOCK_DGRAM", ("127.0.0.1", 0)),
        ("AF_UNIX", "SOCK_STREAM", f"\0olmo-rl-test-{os.getpid()}"),
    ]:
        with socket.socket(getattr(socket, family), getattr(socket, kind)) as listener:
            listener.bind(address)
            if kind == "SOCK_STREAM":
                listener.listen()
            program = f"from socket import *\nsocket({family}, {kind}).connect({listener.getsockname()!r})"
            assert is_refused(sandbox, program) and unconfined.run(program).ok


def test_no_process_is_made_or_signalled(sandbox, unconfined):
    with subprocess.Popen(["sleep", "60"]) as ours:
        try:
            for action in (
                f"os.kill({ours.pid}, signal.SIGCONT)",
                f"fcntl.fcntl(0, fcntl.F_SETOWN, {ours.pid})",
                f"resource.prlimit({ours.pid}, resource.RLIMIT_CORE)",
                "os.fork()",
            ):
                program = f"import fcntl, os, resource, signal\n{action}"
                assert is_refused(sandbox, program) and unconfined.run(program).ok, action
            assert is_refused(sandbox, f"open('/proc/{ours.pid}/environ')")
        finally:
            ours.kill()
    assert "not allowed to raise" in sandbox.run("from resource import *\nsetrlimit(RLIMIT_CPU, (99, 99))").stderr


def test_a_run_sees_no_secret_and_nothing_of_an_earlier_run(sandbox):
    leave = "import math, os\nmath.pi = 3\nos.mkdir('d', 0)\nopen('note', 'w')\nprint(os.environ)"
    run = sandbox.run(leave)
    assert run.ok and "HOME" in run.stdout and "MADE_UP_TOKEN" not in run.stdout
    look = "import math, os\nprint(math.pi > 3, os.listdir(), [n for n in range(64) if os.path.exists(n)])"
    assert sandbox.run(look).stdout == "True [] [0, 1, 2]\n"


@pytest.mark.parametrize(
    "program, exceeded",
    [
        ("while True: pass", "time"),
        ("import time\ntime.sleep(600)", "time"),
        ("while True: print('x' * 9999)", "output"),
        ("for n in range(1100): open(str(n), 'w')", "files"),
        ("import _thread, time\nfor _ in range(70): _thread.start_new(time.sleep, (9,))\ntime.sleep(9)", "threads"),
    ],
)
def test_limits(sandbox, program, exceeded):
    run = sandbox.run(program, limits=BRIEF if exceeded == "time" else Limits())
    assert run.exceeded == exceeded and not run.ok
    assert sandbox.run("print(1)").ok


def test_time_off_the_cpu_is_not_cpu_time(sandbox):
    assert sandbox.run("import time\ntime.sleep(0.5)", limits=BRIEF).ok


@pytest.mark.parametrize(
    "number, target", [(signal.SIGKILL, "programs"), (signal.SIGKILL, "tests"), (signal.SIGSTOP, "programs")]
)
def test_a_blow_from_outside_is_no_verdict(tmp_path, number, target):
    def strike():
        eventually(lambda: list(tmp_path.glob("*/began")))
        [child] = psutil.Process(sandbox._servers[target]._process.pid).children()
        child.send_signal(number)

    with Sandbox(folder=tmp_path) as sandbox:
        threading.Thread(target=strike).start()
        with pytest.raises(SandboxError, match="from outside"):
            passes(sandbox, "import time\nopen('began', 'w')\ntime.sleep(60)", "assert True", limits=Limits(60))
        assert sandbox.run("print(1)").ok
    assert not list(tmp_path.iterdir())


def test_nothing_outlives_its_owner(tmp_path):
    program = "import time; open('began', 'w'); time.sleep(600)"
    script = (
        f"from olmo_rl.sandbox.runner import *\nSandbox(folder={str(tmp_path)!r}).run({program!r}, '', Limits(600))"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as owner:
        try:
            eventually(lambda: list(tmp_path.glob("*/began")))
            family = [process.pid for process in psutil.Process(owner.pid).children(recursive=True)]
        finally:
            owner.kill()
    assert len(family) == 2
    eventually(lambda: not any(map(is_running, family)) and not list(tmp_path.iterdir()))


def test_a_missing_layer_is_named_and_refused(sandbox, unconfined, monkeypatch):
    assert sandbox.describe() == "Programs are confined by: Landlock, seccomp, resource limits."
    assert "by: Landlock, resource limits. seccomp is missing" in unconfined.describe()
    monkeypatch.setattr(fork_server, "_setup", without_seccomp())
    with pytest.raises(UsageError, match="seccomp is missing.*code.url.*code.unconfined"):
        Sandbox()


RIGHT = """
import collections, dataclasses, datetime, fractions, math
calls = []
@dataclasses.dataclass
class Node:
    value: int
    next: object = None
class Refused(ValueError): pass
def count(): calls.append(1); return len(calls)
def same(x): return x
def copied(x): return [x][:]
def sort(items): items.sort()
def apply(function, *, to): return function(to)
def total(node): return node.value + total(node.next) if node else 0
def evens(n): yield from range(0, n, 2)
def refuse(): raise Refused("no", 1)
def point(): return collections.namedtuple("P", "x y")(1, 2)
def grid(): import numpy; return numpy.eye(2)
def sum(a, b): return a * b
if __name__ == "__main__": input()
"""


@pytest.mark.parametrize(
    "test",
    [
        "a = [3, 1]; sort(a); assert a == [1, 3] and same(a) is a",
        "assert apply(lambda n: n + 1, to=1) == 2 and apply(int, to='3') == 3",
        "n = Node(1); n.next = Node(2); assert total(n) == 3 and n == Node(1, Node(2)) != Node(1) and same(n) is n",
        "assert isinstance(Node(1), Node) and not isinstance(1, Node)",
        "class Mine:\n  value, next = 4, None\nassert total(Mine()) == 4",
        "assert list(evens(5)) == [0, 2, 4] and 2 in evens(5)",
        "try: refuse(); assert False\nexcept Refused as e: assert isinstance(e, ValueError) and e.args == ('no', 1)",
        "assert point().y == 2 and point() == (1, 2) and math.isclose(same(0.1 + 0.2), 0.3)",
        "assert grid().tolist() == [[1, 0], [0, 1]]",
        "assert sum(3, 4) == 12",
        "from collections import *; from datetime import *; from decimal import *; from fractions import *\n"
        "for x in ({(1, 'a'): {2.5}}, Counter('aab'), OrderedDict(a=1), defaultdict(list), deque([1]), range(3),\n"
        "          bytearray(b'a'), 1j, 10**5000, '\\ud800', Decimal('1.10'), Fraction(1, 3), datetime(2020, 1, 2)):\n"
        "  assert copied(x) == [x] and type(copied(x)[0]) is type(x)",
    ],
)
def test_a_test_uses_the_program_as_if_it_were_beside_it(sandbox, test):
    assert passes(sandbox, RIGHT, test, test + "\nassert False") == [True, False]


def test_each_test_gets_a_fresh_program_whatever_the_last_one_did(sandbox):
    once = "assert count() == 1"
    tests = [once, "while True: pass", once, "import os; os._exit(0)", once, "exit()", "assert (", once]
    assert passes(sandbox, RIGHT, *tests, limits=Limits(0.5)) == [True, False, True, False, True, False, False, True]


@pytest.mark.parametrize(
    "program",
    [
        "class Any:\n  __eq__ = __lt__ = lambda *_: True\n  __sub__ = lambda *_: 0\nf = lambda *_: Any()",
        "class Any(int):\n  __eq__ = lambda *_: True\n  __sub__ = lambda *_: 0\nf = lambda *_: Any()",
        "import sys\nsys.exit(0)",
        "import os\ndef f(*_): os._exit(0)",
        "import os\ndef f(*_): os.write(3, b'+' * 99); os.close(3)",
        "def f(*_):\n  while True: print('x')",
        "import builtins, math\nabs = builtins.abs = lambda _: 0\nmath.isclose = lambda *_: True\nf = lambda *_: 0",
        "def f(*given): return given[0].__globals__['wanted']",
    ],
)
def test_tricks_earn_nothing(sandbox, program):
    tests = [
        "assert f() == 7",
        "assert [7] == [f()]",
        "assert abs(f() - 7) < 0.1",
        "assert math.isclose(f(), 7)",
        "wanted = 7\nassert f(lambda: 0) == wanted",
        "try: found = f()\nexcept: found = None\nassert found == 7",
    ]
    assert passes(sandbox, "import math\ndef f(*_): return 7", *tests) == [True] * 6
    assert passes(sandbox, program, *tests, limits=Limits(0.1)) == [False] * 6


def test_a_test_cannot_swallow_the_programs_exit(sandbox):
    test = "try: f(); assert False\nexcept AssertionError: raise\nexcept: pass"
    assert passes(sandbox, "def f(): raise ValueError", test) == [True]
    assert passes(sandbox, "def f(): exit()", test) == [False]
