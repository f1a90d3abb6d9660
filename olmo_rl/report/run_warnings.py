"""The warnings that a run gave, from its log."""

import re
from collections import Counter

from olmo_rl.store.folder import RunFolder

_RECORD = re.compile(r"\d{4}-\d\d-\d\d [\d:,]+ rank (\d+) (\w+) ([\w.]+): (.*)")
_MOST_LINES = 12


def read_warnings(folder: RunFolder) -> list[tuple[str, int]]:
    """Our own on rank 0, oldest first. Those that differ only in their numbers come once, with how many there were."""
    if not folder.log.is_file():
        return []
    messages: list[list[str]] = []
    continues = False
    with folder.log.open(encoding="utf-8", errors="replace") as log:
        for line in log:
            if record := _RECORD.match(line):
                rank, level, logger, text = record.groups()
                continues = (rank, level) == ("0", "WARNING") and logger.startswith("olmo_rl")
                if continues:
                    messages.append([text])
            elif continues and len(messages[-1]) < _MOST_LINES:
                messages[-1].append(line.rstrip())

    first_of_kind: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for lines in messages:
        kind = re.sub(r"\b\d[\d.,]*\b( \d[\d.,]*)*", "#", lines[0])
        first_of_kind.setdefault(kind, "\n".join(lines).strip())
        counts[kind] += 1
    return [(text, counts[kind]) for kind, text in first_of_kind.items()]
