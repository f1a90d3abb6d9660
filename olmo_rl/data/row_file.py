"""Rows in an unnamed temporary file, with only their offsets in memory."""

import contextlib
import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from typing import IO

from olmo_rl.data.records import no_room_for_rows
from olmo_rl.data.rows import Row


class RowFile:
    def __init__(self, rows: Iterable[Row]) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise no_room_for_rows(error) from None
        weakref.finalize(self, _discard, self._file)
        self._offsets = array("q", [0])
        for row in rows:  # An error from a user's function passes as it is.
            try:
                self._offsets.append(self._offsets[-1] + self._file.write(json.dumps(row).encode()))
            except OSError as error:
                raise no_room_for_rows(error) from None
        try:
            self._file.flush()
        except OSError as error:
            raise no_room_for_rows(error) from None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index], self._offsets[index + 1]
        return Row(*json.loads(os.pread(self._file.fileno(), end - start, start)))


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()
