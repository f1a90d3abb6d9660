"""An evaluation's folder.

`samples.jsonl` grows by a problem at a time, `unfinished.json` holds the settings and the tokens of the problems under
way, and `summary.json` is written last: a folder that has it is finished.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.store.files import damaged, explaining_write_errors, read_json, write_atomically
from olmo_rl.store.formats import Format
from olmo_rl.types import Completion

FORMAT: Format[dict[str, Any]] = Format()

Sample = dict[str, Any]
Partials = dict[str, tuple[Completion, ...]]


class EvalFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._summary = self.path / "summary.json"
        self._samples = self.path / "samples.jsonl"
        self._unfinished = self.path / "unfinished.json"

    def summary(self, settings: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """The summary, if the evaluation is finished. Finished or not, it must have these settings."""
        for file in (self._summary, self._unfinished):
            if file.exists():
                stored = self._read(file)
                theirs = stored["settings"]
                if changed := [key for key, value in (settings or {}).items() if theirs.get(key) != value]:
                    raise UsageError(
                        f"{self.path} holds another evaluation, which differs in: {', '.join(changed)}. "
                        "Remove it, or choose another --out."
                    )
                return stored if file is self._summary else None
        if settings is not None and self._samples.exists():
            raise UsageError(f"{self._samples} is not from an evaluation that can go on. Choose another --out.")
        return None

    def finished_samples(self) -> dict[str, list[Sample]]:
        if (summary := self.summary()) is None:
            raise UsageError(f"{self.path} is not a finished evaluation: it has no summary.json.")
        problems = self._whole_problems(summary["samples"])
        if len(problems) != summary["problems"]:
            raise damaged(self._samples, ValueError(f"it has {len(problems)} of {summary['problems']} problems"))
        return problems

    def resume(self, settings: Mapping[str, Any]) -> tuple[dict[str, list[Sample]], Partials]:
        """The problems that are done, and the tokens of those that were under way."""
        if not self._unfinished.exists():
            self.save_partials(settings, {})
        done = self._whole_problems(settings["samples"])
        self._write_samples(done)
        return done, {
            name: tuple(Completion(tuple(ids), tuple(logprobs), tuple(at), end) for ids, logprobs, at, end in group)
            for name, group in self._read(self._unfinished)["partials"].items()
            if name not in done
        }

    def append(self, samples: Sequence[Sample]) -> None:
        with explaining_write_errors(self._samples), self._samples.open("ab") as file:
            file.write(_lines(samples))

    def save_partials(self, settings: Mapping[str, Any], partials: Partials) -> None:
        groups = {
            name: [[list(each.tokens), list(each.logprobs), list(each.versions), each.finish] for each in group]
            for name, group in partials.items()
        }
        write_atomically(
            self._unfinished, json.dumps({"format": FORMAT.version, "settings": settings, "partials": groups}).encode()
        )

    def finish(self, problems: Mapping[str, Sequence[Sample]], summary: Mapping[str, Any]) -> dict[str, Any]:
        self._write_samples(problems)
        stored = {"format": FORMAT.version, **summary}
        write_atomically(self._summary, json.dumps(stored, indent=2).encode() + b"\n")
        self._unfinished.unlink()
        return stored

    def _read(self, file: Path) -> dict[str, Any]:
        stored = read_json(file)
        if "settings" not in stored:
            raise UsageError(f"{file} was not written by an evaluation. Choose another folder.")
        return FORMAT.upgrade(file, stored.get("format"), stored)

    def _whole_problems(self, samples: int) -> dict[str, list[Sample]]:
        """A crash may have cut the last problem short."""
        problems: dict[str, list[Sample]] = {}
        try:
            for line in self._samples.read_bytes().split(b"\n")[:-1] if self._samples.exists() else []:
                sample = json.loads(line)
                problems.setdefault(sample["id"], []).append(sample)
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self._samples, error) from error
        return {name: problem for name, problem in problems.items() if len(problem) == samples}

    def _write_samples(self, problems: Mapping[str, Sequence[Sample]]) -> None:
        write_atomically(self._samples, b"".join(map(_lines, problems.values())))


def _lines(samples: Sequence[Sample]) -> bytes:
    return "".join(json.dumps(sample) + "\n" for sample in samples).encode()
