import json
import os
import tempfile

import pytest

from olmo_rl.cli.main import main
from olmo_rl.rehearsal.step import StepMemory
from tests.launch.container import Container


@pytest.fixture(autouse=True)
def no_real_beaker(monkeypatch, tmp_path):
    """With a config path that leads nowhere and no token, the client cannot even be built."""
    pytest.importorskip("gantry")
    for name in list(os.environ):
        if name.startswith("BEAKER_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("BEAKER_CONFIG", str(tmp_path / "beaker.yml"))
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    # gRPC reads its trusted certificates once a process.
    pytest.importorskip("gantry")
    from tests.launch.stand_in import serving

    with serving(tmp_path_factory.mktemp("beaker")) as server:
        yield server


@pytest.fixture
def beaker(_server, no_real_beaker, monkeypatch, tmp_path):
    _server.reset()
    (tmp_path / "beaker.yml").write_text(json.dumps(_server.config | {"default_workspace": "ai2/lab"}))
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(_server.certificate))
    return _server


@pytest.fixture
def container(beaker, tmp_path):
    with tempfile.TemporaryDirectory() as scratch:
        yield Container(beaker, tmp_path, scratch)


@pytest.fixture
def launch(capsys, monkeypatch):
    """Runs the command, and returns its standard output and error."""
    # Measuring a large model takes many seconds, and has tests of its own.
    monkeypatch.setattr("olmo_rl.rehearsal.report.measure", lambda *_, **__: StepMemory(*[0] * len(StepMemory._fields)))

    def run(*arguments, status=0):
        code = main(["launch", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return run
