"""The package as users install it, outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.jobs import assert_learned

UV = Path(sys.executable).with_name("uv")
pytestmark = pytest.mark.skipif(not UV.exists(), reason="needs uv, which `make test` installs")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build_wheel(folder):
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def train_tiny(folder):
    assert str(folder) in run("env/bin/python", "-c", "import olmo_rl; print(olmo_rl.__file__)", cwd=folder)
    run("env/bin/olmo-rl", "train", "tiny", cwd=folder)
    assert_learned(folder / "runs" / "tiny")


def test_the_wheel_is_whole_and_trains(tmp_path):
    wheel = build_wheel(tmp_path)
    package = {str(path.relative_to(ROOT)) for path in (ROOT / "olmo_rl").rglob("*.*") if path.suffix != ".pyc"}
    assert package | {"olmo_rl/py.typed", "olmo_rl/constraints.txt"} <= set(zipfile.ZipFile(wheel).namelist())
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(UV, "pip", "install", "--python", "env", "--no-deps", wheel, cwd=tmp_path)
    # The dependencies are borrowed. The checkout is not: a folder added this way has its own .pth files ignored.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    train_tiny(tmp_path)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_with_only_the_declared_dependencies_trains(tmp_path, source):
    target = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "-c", ROOT / "constraints.txt", "torch", cwd=tmp_path)
    run(UV, "pip", "install", "--python", "env", target, cwd=tmp_path)
    train_tiny(tmp_path)
