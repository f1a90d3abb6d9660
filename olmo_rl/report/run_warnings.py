"""The warnings that a run gave, from its log."""

import re
from collections import Counter
from pathlib import Path

from olmo_rl.run.logs import COMMAND_BEGINS, RUN_BEGINS, RUN_GOES_ON
from olmo_rl.store.folder import RunFolder

_RECORD = re.compile(r"\d{4}-\d\d-\d\d [\d:,]+ rank (\d+) (\w+) ([\w.]+): (.*)")
_MOST_LINES = 12


def read_warnings(folder: RunFolder) -> list[tuple[str, int]]:
    """Our own on rank 0, oldest first. Those that differ only in their numbers come once, with how many there were."""
    if not folder.log.is_file():
        return []
    first_of_kind: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for lines in _warnings_of_the_run(folder.log):
        kind = re.sub(r"\b\d[\d.,]*\b( \d[\d.,]*)*", "#", lines[0])
        first_of_kind.setdefault(kind, "\n".join(lines).strip())
        counts[kind] += 1
    return [(text, counts[kind]) for kind, text in first_of_kind.items()]


def _warnings_of_the_run(file: Path) -> list[list[str]]:
    """The lines of each. Left out are those of a command that was refused, and of a run that was begun anew."""
    kept: list[list[str]] = []
    current = kept  # A log that does not mark its commands is taken whole.
    continues = False
    with file.open(encoding="utf-8", errors="replace") as log:
        for line in log:
            record = _RECORD.match(line)
            if record is None:
                if continues and len(current[-1]) < _MOST_LINES:
                    current[-1].append(line.rstrip())
                continue
            rank, level, logger, text = record.groups()
            is_ours = rank == "0" and logger.startswith("olmo_rl")
            continues = is_ours and level == "WARNING"
            if continues:
                current.append([text])
            elif is_ours and text == COMMAND_BEGINS:
                current = []
            elif is_ours and text == RUN_BEGINS:
                kept = current
            elif is_ours and text == RUN_GOES_ON:
                kept = current = kept + current
    return kept
