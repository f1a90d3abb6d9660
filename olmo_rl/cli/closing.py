"""What a run says when it ends: why, what it learned, and what to do next."""

import shlex
import textwrap
import time
from collections.abc import Iterator
from statistics import fmean

from olmo_core.train import Trainer

from olmo_rl import metric_names
from olmo_rl.cli.progress import ProgressCallback, clock, figures
from olmo_rl.report.evaluations import read_evaluations
from olmo_rl.store.ending import Outcome
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.rollouts import StepRollouts, read_groups
from olmo_rl.train.base_module import LearnerTrainModule

_SAMPLE_CHARACTERS = 300


def closing_summary(trainer: Trainer, progress: ProgressCallback) -> str:
    module, folder, step = trainer.train_module, RunFolder(trainer.save_folder), trainer.global_step
    assert isinstance(module, LearnerTrainModule)
    place = f"step {step:,} of {progress.last_step:,}, after {clock(time.monotonic() - progress.started)}"
    ending = module.supervisor.ending
    is_interrupted = ending.outcome == Outcome.INTERRUPTED
    if is_interrupted:
        headline = f"Interrupted at {place}: {ending.reason}."
    elif ending.outcome == Outcome.SOLVED:
        headline = f"Stopped early at {place}. {ending.reason}"
    elif step and step == progress.first_step:
        headline = f"{folder.path} already holds step {step:,}. To train on, raise --steps or change --save-folder."
    else:
        headline = f"Finished {place}."
    facts = list(_results(folder, progress))
    if ending.skipped_updates:
        facts.append(("Skipped updates", f"{ending.skipped_updates:,}, whose loss or gradient was not finite"))
    facts += [*_sample(folder, step), *_next_steps(folder, step, is_interrupted)]
    width = max((len(label) for label, _ in facts), default=0)
    indented = [(label, text.replace("\n", "\n" + " " * (width + 4))) for label, text in facts]
    return "\n".join(["", headline, *(f"  {label:{width}}  {text}" for label, text in indented)])


def _results(folder: RunFolder, progress: ProgressCallback) -> Iterator[tuple[str, str]]:
    evaluations = read_evaluations(folder)
    for name, (first, *later) in evaluations.items():
        lines = [f"{evaluation} at step {evaluation.step:,}" for evaluation in [first, *later[-1:]]]
        yield f"{'Accuracy' if first.has_accuracy else 'Evaluation'} on {name}", "\n".join(lines)
    if not evaluations:
        yield from (("Evaluation", result) for result in progress.evaluations.values())
    if rows := progress.rows:
        for name in [metric_names.REWARD] if metric_names.REWARD in rows[-1] else figures(rows[-1]):
            first_row, last_row = next(row for row in rows if name in row), rows[-1]
            trend = [f"{row[name]:.3f} at step {row['step']:,}" for row in (first_row, last_row)]
            yield "Reward" if name == metric_names.REWARD else name, ", ".join(dict.fromkeys(trend))
    shares = [s for row in read_metrics(folder.metrics) if (s := row.get(metric_names.MULTI_VERSION_SHARE)) is not None]
    if shares:
        yield "In-flight updates", f"{fmean(shares):.1%} of trained completions spanned two weight versions or more"


def _sample(folder: RunFolder, step: int) -> Iterator[tuple[str, str]]:
    """The last step's completion of median reward, rather than its best."""
    if not folder.rollouts(step).exists():
        return
    rollouts = read_groups(folder.rollouts(step), StepRollouts)
    sampled = [(episode, group.prompt) for group in rollouts.trained + rollouts.filtered for episode in group.episodes]
    episode, prompt = sorted(sampled, key=lambda pair: pair[0].reward)[len(sampled) // 2]
    if prompt.messages:
        yield "Sample prompt", _excerpt(prompt.messages[-1]["content"])
    yield f"Reply (reward {episode.reward:.3g})", _excerpt(episode.text)


def _excerpt(text: str) -> str:
    half = _SAMPLE_CHARACTERS // 2
    text = text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
    return "\n".join(textwrap.wrap(text.replace("\n", "\\n"), 80, replace_whitespace=False))


def _next_steps(folder: RunFolder, step: int, is_interrupted: bool) -> Iterator[tuple[str, str]]:
    run, saved = shlex.quote(str(folder.path)), folder.checkpoint_steps()
    if is_interrupted:
        start = f"step {saved[-1]:,}" if saved else "the start, as nothing was saved"
        yield "To resume", f"run the same command again; it goes on from {start}"
    elif folder.exported(step).is_dir():
        yield "Model", str(folder.exported(step))
    elif saved:
        yield "Model", f"olmo-rl export {run} OUT"
    if step:
        yield "Report", f"olmo-rl report {run}"
