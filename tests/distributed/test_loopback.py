"""The listening sockets of a real run, started by the manual's own torchrun command."""

import contextlib
import ipaddress
import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from tests.conftest import ROOT


def manual_commands():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("scripts/**/*.py")]
    return [command for page in pages for command in re.findall(r"\S*torchrun --[^`\n]*", page.read_text())]


def listening_addresses(process):
    addresses = set()
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {one.laddr for one in member.net_connections() if one.status == psutil.CONN_LISTEN}
    return addresses


def test_the_manuals_commands_for_one_machine_ask_for_loopback():
    commands = [command for command in manual_commands() if "--nnodes" not in command]
    assert commands and not [command for command in commands if "olmo_rl.distributed." not in command]


@pytest.mark.full
def test_two_ranks_and_two_engines_listen_on_loopback_only(tmp_path):
    command = [sys.executable, "-m", "olmo_rl.distributed.torchrun", "--nproc-per-node=2"]
    command += ["-m", "olmo_rl", "train", "tiny", "--steps=1", "--data_loader.engine.count=2"]
    # The suite's own setting must not do the command's work.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    seen, interfaces = set(), set()
    with subprocess.Popen([*command, f"--save-folder={tmp_path}"], env=environment) as torchrun:
        try:
            while torchrun.poll() is None:
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(torchrun.pid)
                    seen |= listening_addresses(process)
                    interfaces |= {rank.environ().get("GLOO_SOCKET_IFNAME") for rank in process.children()}
                time.sleep(0.25)
        finally:
            torchrun.terminate()
    assert torchrun.returncode == 0
    # Without it, gloo takes the address of the machine's name, which on some machines is loopback by chance.
    assert interfaces & {"lo", "lo0"}
    assert len(seen) >= 5  # The store, each rank's gloo and each engine's link.
    assert not [address for address in seen if not ipaddress.ip_address(address.ip).is_loopback]
