"""All that a job needs besides its image, in one archive: this very package, its pins, the config, the user's files.

Upstream's launcher clones a GitHub repository instead, which a user who installed a wheel does not have.
"""

import ast
import gzip
import hashlib
import io
import json
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olmo_rl.data.imports import is_import_path
from olmo_rl.errors import UsageError
from olmo_rl.launch.folders import on_mount
from olmo_rl.launch.layout import Layout
from olmo_rl.launch.node.manifest import RECIPE_FILE
from olmo_rl.launch.packages import PACKAGE
from olmo_rl.run.codec import CLASS_KEY
from olmo_rl.run.config import BaseRunConfig
from olmo_rl.run.config_file import config_data, whole_config_from_data
from olmo_rl.run.overrides import override
from olmo_rl.store.path_fields import PathKind, map_paths

MAX_BYTES = 256 * 2**20

# As a Python recipe, it puts its folder on `sys.path`, last: the user's modules are found, and hide no others.
_JOB_RECIPE = b"from olmo_rl.launch.node.recipe import recipe\n"


def validate(config: BaseRunConfig) -> None:
    """As `config.validate`, but a file on a Weka mount need not be on this machine: one that is stands in for it."""

    def stand_in(kind: PathKind, text: str) -> str:
        if not on_mount(text, config):
            return text
        return f"{__file__}:validate" if is_import_path(text) else __file__

    map_paths(config, stand_in).validate()


class Bundle:
    """The user's files and the config that names them. The job works in `work/`, which holds those files."""

    def __init__(self, config: BaseRunConfig, layout: Layout, recipe: Path | None) -> None:
        self._launched, self._size = config, 0
        self._roots = [Path.cwd()] + ([recipe.resolve().parent] if recipe else [])
        self.files: dict[str, bytes] = {}
        """The user's own, by their names in the archive."""
        if recipe is not None:
            self._add_code(recipe.resolve(), recipe.resolve().parent, "work")
        # Through plain data and back, a function that a Python recipe put in the config becomes its name.
        self.config = map_paths(whole_config_from_data(config_data(config), Path("The config")), self._carry)
        """As the job reads it, with paths relative to `work/`."""
        if layout.ray:
            self.config = override(self.config, {"data_loader.engine.ray": True})
        self._data = config_data(self.config)
        self._carry_classes(self._data)

    def files_digest(self) -> str | None:
        if not self.files:
            return None
        return hashlib.sha256(_tar(self.files)).hexdigest()[:12]

    def archive(self, more: Mapping[str, bytes]) -> bytes:
        """A .tar.gz of the user's files, the config, this package, and `more`."""
        members = {**self.files, **more}
        members["config.json"] = json.dumps(self._data, indent=2).encode()
        members[f"work/{RECIPE_FILE}"] = _JOB_RECIPE
        for file in PACKAGE.rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                members[f"lib/olmo_rl/{file.relative_to(PACKAGE)}"] = file.read_bytes()
        return gzip.compress(_tar(members), compresslevel=6, mtime=0)

    def _carry_classes(self, data: Any) -> None:
        """Adds the code of each class that a config's data names, such as a user's callback."""
        if isinstance(data, dict):
            if ":" in data.get(CLASS_KEY, ""):
                data[CLASS_KEY] = self._carry(PathKind.FUNCTION, data[CLASS_KEY])
            elif CLASS_KEY in data:
                self._carry_module(data[CLASS_KEY].rpartition(".")[0])
            data = list(data.values())
        if isinstance(data, list):
            for item in data:
                self._carry_classes(item)

    def _carry(self, kind: PathKind, text: str) -> str:
        """Adds what `text` names, if that is on this machine only. Returns the job's name for it."""
        if kind in (PathKind.DATA, PathKind.FUNCTION) and is_import_path(text):
            where, _, name = text.rpartition(":")
            if where.endswith(".py"):
                return f"{self._carry_path(PathKind.FUNCTION, where)}:{name}"
            self._carry_module(where)
            return text
        if kind is not PathKind.FUNCTION:
            return self._carry_path(kind, text)
        if ":" in text:
            raise UsageError(
                f"A job cannot import {text}. Define it at the top level of a file whose name has no spaces, and give "
                "the function or class itself, or file.py:name."
            )
        return text

    def _carry_module(self, name: str) -> None:
        for root in self._roots:
            self._add_module(name, root, "work")

    def _carry_path(self, kind: PathKind, text: str) -> str:
        if text == "-":
            raise UsageError("A job cannot read this terminal's standard input. Save the data in a file.")
        path = Path(os.path.abspath(os.path.expanduser(text)))
        if on_mount(text, self._launched) or (os.path.exists(path) and on_mount(str(path), self._launched)):
            return str(path)
        if not _is_here(kind, path):
            if text.startswith(("/", ".", "~")):
                raise UsageError(f"The job will not find {text}: it is neither here nor on a mount of launch.weka.")
            return text
        if kind is PathKind.FUNCTION:
            self._add_code(path, path.parent, f"work/files{path.parent}")
        else:
            for file in _files_of(path):
                self._add(file, f"work/files{file}")
        return f"./files{path}"

    def _add_module(self, name: str, root: Path, target: str) -> None:
        """If the module is one of the user's, in `root`. A package goes whole."""
        top = name.partition(".")[0]
        if top and top != "olmo_rl":
            is_package = (root / top / "__init__.py").is_file() or "." in name
            for file in [root / f"{top}.py", *(sorted((root / top).rglob("*.py")) if is_package else [])]:
                if file.is_file():
                    self._add_code(file, root, target)

    def _add_code(self, file: Path, root: Path, target: str) -> None:
        """A file, and the modules in `root` that it imports."""
        name = os.path.normpath(f"{target}/{file.relative_to(root)}")
        if name in self.files:
            return
        self._add(file, name)
        try:
            nodes = ast.walk(ast.parse(self.files[name] if file.suffix == ".py" else ""))
        except SyntaxError as error:
            raise UsageError(f"{file}, line {error.lineno}: {error.msg}.") from None
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    self._add_module(prefix + alias.name, root, target)

    def _add(self, file: Path, name: str) -> None:
        name = os.path.normpath(name)
        self._size += 0 if name in self.files else file.stat().st_size
        if self._size > MAX_BYTES:
            raise UsageError(
                f"With {file}, the job's local files pass {MAX_BYTES >> 20} MiB. Put it on a mount of launch.weka."
            )
        self.files[name] = file.read_bytes()


def _is_here(kind: PathKind, path: Path) -> bool:
    if kind is PathKind.MODEL:  # Any other folder only happens to have a hub model's name.
        return os.path.exists(path / "config.json") or os.path.exists(path / "model_and_optim")
    return os.path.exists(path)


def _files_of(path: Path) -> list[Path]:
    """The file itself, or all that a folder has and does not hide. OLMo-core's checkpoints hide their metadata."""
    if not path.is_dir():
        return [path]
    files = []
    for file in sorted(path.rglob("*")):
        hidden = [part for part in file.relative_to(path).parts if part.startswith(".")]
        if file.is_file() and all(part.startswith(".metadata") for part in hidden):
            files.append(file)
    return files


def _tar(members: Mapping[str, bytes]) -> bytes:
    """With no times or owners in it, so that the same files give the same bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in sorted(members.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
