import os
from pathlib import Path

import pytest

# Set before any library reads them: tests stay on loopback, and leave the other core to the other test worker.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    TINKER_TELEMETRY="0",
    TINKER_BASE_URL="http://127.0.0.1:1",  # With none, the SDK would call the hosted service.
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and known cases that lies beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A client of the bucket `runs`."""
    from tests.s3_server import serve_bucket

    yield from serve_bucket(tmp_path, monkeypatch)


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    if marker and not marker.kwargs.get("or_cpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
