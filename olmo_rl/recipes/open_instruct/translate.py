"""The flags as config keys. Each flag that was given ends with a key or a note: none is dropped in silence."""

from collections.abc import Sequence

from olmo_rl.errors import UsageError
from olmo_rl.recipes.open_instruct.draft import Draft
from olmo_rl.recipes.open_instruct.flags import DIRECT
from olmo_rl.recipes.open_instruct.parse import REASONS, Flags
from olmo_rl.recipes.open_instruct.sections import data, hardware, job, learning, model, rewards, tools

_SECTIONS = (
    model.translate_model,
    model.translate_prompts,
    data.translate_training_data,
    data.translate_evaluation,
    rewards.translate_rewards,
    rewards.translate_code,
    rewards.translate_judge,
    tools.translate_tools,
    learning.translate_sampling,
    learning.translate_loss,
    learning.translate_ratio,
    learning.translate_schedule,
    hardware.translate_placement,
    hardware.translate_memory,
    job.translate_clusters,
    job.translate_variables,
    job.translate_names,
    job.translate_saving,
)


class Translation(Draft):
    """The finished draft for a command line. It raises one `UsageError` that lists all that cannot be converted."""

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__(Flags(arguments))
        if not self.flags.given:
            raise UsageError("There are no flags. Give them after `--`, as in: olmo-rl convert -- --beta 0.0")
        for name, (key, _) in DIRECT.items():
            self.set(key, self.flags[name], name)
        for translate in _SECTIONS:
            translate(self)
        if self.flags.problems:
            lines = [f"  {', '.join(flags)}: {_sentence(problem)}" for problem, flags in self.flags.problems.items()]
            raise UsageError("\n".join(["These flags cannot be converted:", *lines]))
        for name in self.flags.given.keys() - self.keys.keys() - self.notes.keys() - dict(self.changes).keys():
            self.note(name, f"no effect: {REASONS.get(name, 'the other flags leave it nothing to change')}")

    def report(self) -> list[str]:
        """First what will be different, and then, apart, a line for each flag."""
        flags = self.flags
        lines = ["Changes of meaning"]
        lines += [f"warning: {flags.spelling(name)}: {_sentence(difference)}" for name, difference in self.changes]
        lines += ["", "Translated"]
        lines += [
            f"{spelt} -> {', '.join(self.keys[name])}" for name, spelt in flags.given.items() if name in self.keys
        ]
        notes = [f"note: {flags.spelling(name)}: {_sentence(note)}" for name, note in sorted(self.notes.items())]
        if flags.command:
            notes.append(f"note: skipped the words that start a program: {' '.join(flags.command)}")
        return [*lines, "", "Notes", *notes] if notes else lines


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else text + "."
