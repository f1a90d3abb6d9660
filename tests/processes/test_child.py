import socket
import subprocess
import sys
import time

import psutil

from olmo_rl.processes.child import Child
from tests.engines.waiting import living


def run(code, **options):
    return Child("timeit", arguments=["-n1", "-r1", code], **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_all_output_is_passed_on_and_its_last_lines_are_kept(capfd):
    child = run("import os; print(*range(100_000), sep=chr(10)); os._exit(3)", to_log=False)
    wait_until(lambda: not child.alive)
    ended = child.end()
    assert ended.status == 3 and ended.output.split() == [str(number) for number in range(99_950, 100_000)]
    assert capfd.readouterr().err.split() == [str(number) for number in range(100_000)]


def test_a_descriptor_reaches_the_child_and_closes_when_that_is_killed():
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            code = f"import os, time; os.write({theirs.fileno()}, b'%d' % os.getpid()); time.sleep(600)"
            child = run(code, descriptors=[theirs.fileno()])
        assert int(ours.recv(20)) == child.pid
        child.kill()
        assert ours.recv(1) == b"" and child.end().status == 137


def test_a_daemon_does_not_outlive_a_killed_owner_which_needed_no_torch():
    daemon = "import os, time; os.system('setsid sleep 601 &'); time.sleep(600)"
    code = (
        "import sys, time; import olmo_rl.processes.peer; from olmo_rl.processes.child import Child;"
        f"assert 'torch' not in sys.modules; Child('timeit', arguments=[{daemon!r}]); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as owner:
        try:
            wait_until(lambda: ["sleep", "601"] in living(psutil.Process(owner.pid).children(recursive=True)))
            family = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    wait_until(lambda: not living(family))
