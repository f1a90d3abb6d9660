"""`metrics.jsonl`: one object a step, although the Trainer reports a step in several parts."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olmo_rl.store.files import explaining_write_errors, write_atomically


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Every step's row. Of a row whose writing was cut short, the whole values are kept."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_text(errors="replace").splitlines():
        while line:
            try:
                rows.append(json.loads(line))
                break
            except ValueError:
                # Drop the last value, and try again.
                head, separator, _ = line.rpartition(', "')
                line = head + "}" if separator else ""
    # Damage may also leave valid JSON that is no step's row. The audit reports the step that then has none.
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


class MetricsWriter:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Drops the rows of steps that the run will take again."""
        rows = [row for row in read_metrics(path) if row["step"] <= resumed_step]
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
        self._path = path
        self._last = rows[-1] if rows else {"step": 0}

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        if step < max(1, self._last["step"]):
            return
        values: dict[str, float | None] = {}
        for name, value in metrics.items():
            if not name.startswith("_"):
                values[name] = value if math.isfinite(value) else None  # JSON has no NaN.
        with explaining_write_errors(self._path), self._path.open("r+b") as file:
            if step > self._last["step"]:
                self._last = {"step": step} | values
                file.seek(0, 2)
                file.write(json.dumps(self._last).encode() + b"\n")
            elif added := {name: value for name, value in values.items() if name not in self._last}:
                # Only the closing brace is overwritten, so no crash can lose what the row already holds.
                self._last |= added
                file.seek(-len("}\n"), 2)
                file.write(b", " + json.dumps(added)[1:].encode() + b"\n")
