"""The versions of stored formats, and the way from each to the next."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from olmo_rl.errors import UsageError

Content = TypeVar("Content")


class Format(Generic[Content]):
    """One kind of stored file. It starts at version 1, and each upgrade function makes the next version.

    To change a format, append a function that turns what the last release wrote into what this one reads:

        def _add_precision(record):
            return record | {"precision": None}

        FORMAT = Format(_add_precision)  # FORMAT.version is 2
        record = FORMAT.upgrade(path, record.pop("format", None), record)

    Files are upgraded in memory as they are read. What is on disk stays as it was written.
    """

    def __init__(self, *upgrades: Callable[[Content], Content]) -> None:
        self._upgrades = upgrades
        self.version = len(upgrades) + 1
        """The version that this release writes."""

    def upgrade(self, path: Path | str, found: object, content: Content) -> Content:
        """The content of a file of version `found`, in the current version's form."""
        if not isinstance(found, int) or isinstance(found, bool) or found < 1:
            raise UsageError(f"{path} has format {found!r}, which olmo-rl never wrote. It should be a number from 1.")
        if found > self.version:
            raise UsageError(
                f"{path} has format {found}, and this olmo-rl reads formats up to {self.version}. Upgrade olmo-rl."
            )
        for upgrade in self._upgrades[found - 1 :]:
            content = upgrade(content)
        return content
