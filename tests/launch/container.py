"""What Beaker would make of a submitted experiment, in an image that has the dependencies but no olmo-rl."""

import json
import subprocess
import sysconfig
import venv
from pathlib import Path

from tests.launch.replicas import Replicas


class Container:
    """`scratch` must have a short path, since Unix sockets go in it."""

    def __init__(self, beaker, folder, scratch):
        self._beaker, self._folder, self.scratch = beaker, folder, Path(scratch)
        self._image = folder / "image"
        venv.create(self._image)
        (packages,) = self._image.glob("lib/*/site-packages")
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        imported = subprocess.run([self._image / "bin/python", "-Ic", "import olmo_rl.cli"], capture_output=True)
        assert imported.returncode == 1

    @property
    def _task(self):
        """Of the experiment that was submitted last."""
        (task,) = list(self._beaker.experiments.values())[-1]["tasks"]
        return task

    @property
    def save_folder(self):
        return Path(self._task["arguments"][-1])

    def metrics(self):
        file = self.save_folder / "metrics.jsonl"
        whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [row for row in map(json.loads, whole_lines) if row["step"]]

    def start(self, hosts=None, **more_variables):
        """Runs the very command, with the spec's variables."""
        task = self._task
        (mount,) = (mount for mount in task["datasets"] if "beaker" in mount["source"])
        for name, content in self._beaker.datasets[mount["source"]["beaker"].removeprefix("ada/")].items():
            (self._folder / name).write_bytes(content)
        # Only a real container could put the dataset at its mount path, or has a /root of its own.
        archive, save_folder = task["arguments"]
        assert Path(archive).parent == Path(mount["mountPath"])
        command = [*task["command"], str(self._folder / Path(archive).name), save_folder]
        variables = {variable["name"]: variable["value"] for variable in task["envVars"] if "value" in variable}
        variables["PYTORCH_KERNEL_CACHE_PATH"] = f"{self._folder}{variables['PYTORCH_KERNEL_CACHE_PATH']}"
        variables |= {
            "PATH": f"{self._image}/bin:/usr/sbin:/usr/bin:/bin",
            "PIP_NO_INDEX": "1",
            "TMPDIR": str(self.scratch),
        }
        return Replicas(command, task.get("replicas", 1), self._folder, hosts, **variables | more_variables)
