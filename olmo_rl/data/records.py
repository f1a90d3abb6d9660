"""A row as its source holds it, and the messages that reading it may give."""

import functools
import logging
import re
import tempfile
from typing import Any, NamedTuple

from olmo_rl.errors import UsageError

log = logging.getLogger(__name__)

_warned: set[tuple[str, str]] = set()


class Record(NamedTuple):
    where: str
    """Such as "train.jsonl, line 7"."""
    fields: dict[str, Any]
    delimiter: str = ""
    """Between the cells, if the file is a table."""
    encoding: str = ""
    """That which a text file was read in."""


@functools.lru_cache(maxsize=1024)
def column_key(name: object) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def warn_once(where: str, kind: str, message: str) -> None:
    """Warns of the first row of each file that has this kind of doubt."""
    key = (where.rpartition(", ")[0], kind)
    if key not in _warned:
        _warned.add(key)
        log.warning("%s (and perhaps later rows): %s", where, message)


def no_room_for_rows(error: OSError) -> UsageError:
    return UsageError(
        f"Cannot keep the rows in a temporary file in {tempfile.tempdir or 'TMPDIR'}: {error.strerror or error}. "
        "Free some space there, or set TMPDIR to a folder that has room."
    )
