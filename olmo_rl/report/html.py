"""The report as one file, with its data, styles and scripts inside. `page/` holds their sources."""

import base64
import functools
import hashlib
import json
import math
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import jinja2

from olmo_rl import __version__, metric_names
from olmo_rl.errors import RunError, UsageError
from olmo_rl.report.evaluations import Evaluation
from olmo_rl.report.prompt_results import LISTED
from olmo_rl.report.rollout_sample import BUDGET, sample_rollouts
from olmo_rl.report.runs import ReportedRun, config_table
from olmo_rl.run.logs import printable
from olmo_rl.store.files import write_atomically
from olmo_rl.store.folder import RunFolder

_PAGE = Path(__file__).parent / "page"
_SCRIPTS = ("uplot/uPlot.iife.min.js", "data.js", "chart.js", "charts.js", "rollouts.js")
_COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#64748b")


def write_report(paths: Sequence[Path], out: Path) -> None:
    folders = list({path.resolve(): RunFolder.existing(path) for path in paths}.values())
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UsageError(f"--out must name an .html file, not {out}.")
    runs = [ReportedRun(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    try:
        write_atomically(out, _render(runs).encode(errors="replace"))
    except (RunError, OSError) as error:
        cause = getattr(error.__cause__ or error, "strerror", error)
        raise UsageError(f"Cannot write {out}: {cause}. Choose another file with --out.") from error


def _names(folders: Sequence[RunFolder]) -> list[str]:
    """The folders' own names, or as much of their paths as tells them apart."""
    paths = [folder.path.resolve() for folder in folders]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [os.path.relpath(path, os.path.commonpath([path.parent for path in paths])) for path in paths]


def _render(runs: Sequence[ReportedRun]) -> str:
    colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(runs))]
    data = [
        {
            "name": run.name,
            "colour": colour,
            "metrics": run.columns(),
            "notFinite": run.steps_not_finite(),
            "resumes": [stage.after_step for stage in run.resumes],
            "evaluations": {name: _evaluation_columns(series) for name, series in run.evaluations.items()},
            "rollouts": sample_rollouts(run.folder, run.model, BUDGET // len(runs)),
        }
        for run, colour in zip(runs, colours, strict=True)
    ]
    licence = f"/* uPlot\n{_read('uplot/LICENSE')}*/"
    script = "\n".join([licence, *map(_read, _SCRIPTS)])
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        figure=_figure, printable=printable, json=functools.partial(json.dumps, ensure_ascii=False)
    )
    return environment.from_string(_read("report.html")).render(
        runs=list(zip(runs, colours, strict=True)),
        data=data,
        reward=metric_names.REWARD,
        listed=LISTED,
        is_timed=any(run.values(metric_names.TIME_TOTAL) for run in runs),
        config=list(config_table([run.config for run in runs])),
        style=_read("uplot/uPlot.min.css") + _read("report.css"),
        script=script,
        # The browser runs this script and no other, and fetches nothing, whatever a model wrote.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        version=__version__,
    )


def _evaluation_columns(series: Sequence[Evaluation]) -> dict[str, object]:
    return {
        "hasAccuracy": series[0].has_accuracy,
        "steps": [each.step for each in series],
        "accuracy": [each.accuracy for each in series],
        "low": [each.interval[0] for each in series],
        "high": [each.interval[1] for each in series],
        "meanReward": [each.mean_reward for each in series],
    }


def _figure(value: float) -> str:
    """Three decimals, or as many as it takes not to pass for a whole number."""
    if not math.isfinite(value):
        return str(value)
    decimals = 3
    while decimals < 9 and value != round(value) and round(value, decimals) == round(value):
        decimals += 1
    return f"{value:,.{decimals}f}"


def _read(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")
