import pytest

from tests.serve.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("serve") / "server", "--limits.context=512", "--limits.adapters=3") as running:
        yield running


@pytest.fixture
def service(server):
    with server.connect() as client:
        yield client
