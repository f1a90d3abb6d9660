"""A run's progress on a terminal: a few lines that redraw themselves."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from olmo_rl import metric_names
from olmo_rl.cli.progress import ProgressCallback, clock, figures, say
from olmo_rl.rollout.filtering import pass_rate
from olmo_rl.run.logs import printable
from olmo_rl.train._upstream import cancel_reason
from olmo_rl.train.base_module import LearnerTrainModule

_LOADING = "Loading the data and the model"
_WIDTH = 24
_LONG_STEP_SECONDS = 60.0


@contextlib.contextmanager
def showing(progress: ProgressCallback) -> Iterator[None]:
    """The live view if standard error is a terminal, and otherwise the callback's plain lines."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    if not (sys.stderr.isatty() and console.is_interactive):
        say(f"{_LOADING}.")
        with _telling_of_long_steps(progress):
            yield
        return
    progress.prints_steps = False
    bars = "_.-=+*#@" if console.options.ascii_only else "▁▂▃▄▅▆▇█"
    with Live(console=console, get_renderable=lambda: render(progress, bars), redirect_stdout=False, transient=True):
        console.show_cursor()  # A run that is killed could not bring it back.
        yield


@contextlib.contextmanager
def _telling_of_long_steps(progress: ProgressCallback) -> Iterator[None]:
    """A log that is silent for many minutes looks like a hang."""
    ended = threading.Event()

    def watch() -> None:
        done_before = progress.done
        while not ended.wait(_LONG_STEP_SECONDS):
            is_training = progress.first_step is not None and progress.done < progress.last_step
            if is_training and progress.done == done_before and (batch := _next_batch(progress)) is not None:
                say(f"Still on step {progress.done + 1:,}. The next batch has {batch.text}.")
            done_before = progress.done

    threading.Thread(target=watch, name="olmo-rl-long-steps", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class _NextBatch(NamedTuple):
    ready: int
    size: int
    text: str


def _next_batch(progress: ProgressCallback) -> _NextBatch | None:
    """None in a run without rollouts."""
    service = getattr(progress.trainer.data_loader, "service", None)
    if service is None:
        return None
    ledger = service.coordinator.ledger
    ready = min(ledger.finished, ledger.batch_size)
    text = f"{ready} of {ledger.batch_size} groups"
    for kind, groups in list(service.coordinator.discarded.items()):
        if groups:
            text += f", {len(groups)} {kind}"
            if kind == "filtered":  # Tells problems that are too hard from those that are too easy.
                text += f" ({fmean(map(pass_rate, groups[:])):.0%} correct)"
    if ready == ledger.batch_size and not ledger.is_training and not ledger.ready():
        text += ", but waits for an older group"
    return _NextBatch(ready, ledger.batch_size, text)


def sparkline(values: Sequence[float], bars: str, width: int = _WIDTH) -> str:
    """The whole series, averaged down to at most `width` bars."""
    count = min(width, len(values))
    means = [fmean(values[i * len(values) // count : (i + 1) * len(values) // count]) for i in range(count)]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(bars[round((mean - low) / ((high - low) or 1) * (len(bars) - 1))] for mean in means)


def render(progress: ProgressCallback, bars: str) -> RenderableType:
    elapsed = clock(time.monotonic() - progress.started)
    if progress.first_step is None:
        return Text(f"{_LOADING}  {elapsed}")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(width=_WIDTH, no_wrap=True)
    table.add_column()

    def add(label: str, picture: RenderableType, text: str) -> None:
        table.add_row(Text(printable(label)), picture, Text(printable(text)))

    left = progress.seconds_left()
    times = f"{elapsed} elapsed" + ("" if left is None else f", {clock(left)} left")
    add("step", _bar(progress.done, progress.last_step), f"{progress.done:,} of {progress.last_step:,}, {times}")

    rows = progress.rows[:]
    latest = figures(rows[-1]) if rows else {}
    for name in [metric_names.REWARD] if metric_names.REWARD in latest else list(latest):
        values = [row[name] for row in rows if name in row]
        label = latest.pop(name).rpartition(" ")[0]
        add(label, Text(sparkline(values, bars), "green"), f"{values[-1]:.3f}, from {values[0]:.3f}")

    if (batch := _next_batch(progress)) is not None:
        add("next batch", _bar(batch.ready, batch.size), batch.text)

    lines = [Text(", ".join(latest.values()))] if latest else []
    lines += [Text(printable(f"evaluation {result}")) for result in progress.evaluations.values()]
    if isinstance(module := progress.trainer.train_module, LearnerTrainModule):
        stopping = ", then saving and stopping" if cancel_reason(progress.trainer) else ""
        lines.append(Text(f"now {module.watchdog.phase}{stopping}", "dim"))
    return Group(table, *lines)


def _bar(done: int, total: int) -> ProgressBar:
    return ProgressBar(total=max(1, total), completed=done, width=_WIDTH, complete_style="cyan", finished_style="cyan")
