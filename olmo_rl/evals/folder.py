"""An evaluation's folder.

`samples.jsonl` grows by a problem at a time, `unfinished.json` holds the settings and the tokens of the problems under
way, and `summary.json` is written last: a folder that has it is finished.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_rl.errors import UsageError
from olmo_rl.store.files import damaged, explaining_write_errors, read_json, write_atomically
from olmo_rl.store.formats import Format
from olmo_rl.types import Completion, Episode, Turn

SampleLine = dict[str, Any]
"""A line of samples.jsonl."""

OPTIONAL_SETTINGS = ("rewards", "turns", "date")
"""Stored only when they are not the default, and never by format 1."""


def _allow_turns(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept a completion as a list of its fields, and did not record every setting."""
    unrecorded = list(OPTIONAL_SETTINGS)
    if "partials" in stored:
        unrecorded += ["stop_tokens", "stop_strings"]  # They lacked the template's end of turn.
        names = ["tokens", "logprobs", "versions", "finish"]
        for problem, completions in stored["partials"].items():
            episodes = [{"completion": dict(zip(names, values, strict=True))} for values in completions]
            stored["partials"][problem] = {"episodes": episodes, "prompt": {}}
    return stored | {"unrecorded_settings": unrecorded}


FORMAT = Format(_allow_turns)


@dataclass(frozen=True)
class UnfinishedProblem:
    """The episodes of one problem, unscored and as far as they have come."""

    episodes: tuple[Episode, ...]
    prompt: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """The `tokens` and `messages` of its prompt, if an environment added to the row's."""


class EvalFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._summary = self.path / "summary.json"
        self._samples = self.path / "samples.jsonl"
        self._unfinished = self.path / "unfinished.json"

    def stored_settings(self) -> dict[str, Any]:
        """Those of the evaluation that it holds, finished or not. Empty if it holds none."""
        for file in (self._summary, self._unfinished):
            if file.exists():
                return self._read(file)["settings"]
        return {}

    def summary(self, settings: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """The summary, if the evaluation is finished. Finished or not, it must have these settings."""
        for file in (self._summary, self._unfinished):
            if not file.exists():
                continue
            stored = self._read(file)
            unrecorded = stored.pop("unrecorded_settings", ())
            if settings is not None:
                changed = [key for key in differing_settings(settings, stored["settings"]) if key not in unrecorded]
                if changed:
                    raise UsageError(
                        f"{self.path} holds another evaluation, which differs in: {', '.join(changed)}. "
                        "Remove it, or choose another --out."
                    )
            return stored if file is self._summary else None
        if settings is not None and self._samples.exists():
            raise UsageError(f"{self._samples} is not from an evaluation that can go on. Choose another --out.")
        return None

    def finished_samples(self) -> dict[str, list[SampleLine]]:
        summary = self.summary()
        if summary is None:
            raise UsageError(f"{self.path} is not a finished evaluation: it has no summary.json.")
        problems = self._whole_problems(summary["samples"])
        if len(problems) != summary["problems"]:
            raise damaged(self._samples, ValueError(f"it has {len(problems)} of {summary['problems']} problems"))
        return problems

    def resume(self, settings: Mapping[str, Any]) -> tuple[dict[str, list[SampleLine]], dict[str, UnfinishedProblem]]:
        """The problems that are done, and those that were under way."""
        if not self._unfinished.exists():
            self.save_unfinished(settings, {})
        done = self._whole_problems(settings["samples"])
        self._write_samples(done)
        unfinished = {}
        for problem, stored in self._read(self._unfinished)["partials"].items():
            if problem not in done:
                prompt = {name: tuple(values) for name, values in stored["prompt"].items()}
                unfinished[problem] = UnfinishedProblem(tuple(map(_decode_episode, stored["episodes"])), prompt)
        return done, unfinished

    def append(self, samples: Sequence[SampleLine]) -> None:
        with explaining_write_errors(self._samples), self._samples.open("ab") as file:
            file.write(_lines(samples))

    def save_unfinished(self, settings: Mapping[str, Any], problems: Mapping[str, UnfinishedProblem]) -> None:
        record = {"format": FORMAT.version, "settings": settings, "partials": problems}
        write_atomically(self._unfinished, json.dumps(record, default=_as_json).encode())

    def finish(self, problems: Mapping[str, Sequence[SampleLine]], summary: Mapping[str, Any]) -> dict[str, Any]:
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

    def _whole_problems(self, samples: int) -> dict[str, list[SampleLine]]:
        """A crash may have cut the last problem short."""
        if not self._samples.exists():
            return {}
        problems: dict[str, list[SampleLine]] = {}
        try:
            for line in self._samples.read_bytes().split(b"\n")[:-1]:
                sample = json.loads(line)
                problems.setdefault(sample["id"], []).append(sample)
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self._samples, error) from error
        return {name: problem for name, problem in problems.items() if len(problem) == samples}

    def _write_samples(self, problems: Mapping[str, Sequence[SampleLine]]) -> None:
        write_atomically(self._samples, b"".join(map(_lines, problems.values())))


def differing_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """A setting that only one has was added by a later release, unless it is one of the optional ones."""
    shared = [key for key in first if key in second and key not in OPTIONAL_SETTINGS]
    return [key for key in [*shared, *OPTIONAL_SETTINGS] if first.get(key) != second.get(key)]


def _lines(samples: Sequence[SampleLine]) -> bytes:
    return "".join(json.dumps(sample) + "\n" for sample in samples).encode()


def _as_json(value: Any) -> Any:
    """For what `json` does not know: our dataclasses, and the arrays in which engines return tokens."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return list(value)


def _decode_episode(stored: dict[str, Any]) -> Episode:
    drawn = stored["completion"]
    return Episode(
        Completion(tuple(drawn["tokens"]), tuple(drawn["logprobs"]), tuple(drawn["versions"]), drawn["finish"]),
        text="",
        reward=0.0,
        parts=stored.get("parts", {}),
        turns=tuple(Turn(turn["sampled"], tuple(turn["added"]), turn["kept"]) for turn in stored.get("turns", ())),
        transcript=tuple(stored.get("transcript", ())),
        env_state=stored.get("env_state"),
    )
