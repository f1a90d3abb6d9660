"""Warnings of rewards and prompts that are each valid, but were probably not meant for each other."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.rewards.registry import implementation_of, read_definitions
from olmo_rl.rewards.settings import VerifierSettings
from olmo_rl.rewards.verifiers import resolve

log = logging.getLogger(__name__)

_ASKS_FOR_MATH_FORMAT = re.compile(r"boxed|answer\W{0,3}:|<answer>", re.IGNORECASE)
_PROMPTS_TO_READ = 1000
"""Of each source. Rendering every prompt of a large one again would hold up the start."""


def warn_of_unused_verifiers(config: RewardConfig, datasets: Iterable[PromptDataset]) -> None:
    """Defining a verifier only gives it a name, which is easily taken for choosing it."""
    definitions = read_definitions(config.verifiers)
    used = {resolve(name, definitions) for dataset in datasets for name in dataset.verifier_rows}
    for name, definition in definitions.items():
        is_a_recipes_own = isinstance(definition.function, str) and definition.function.startswith("olmo_rl.")
        if name not in used and not is_a_recipes_own:
            log.warning(
                f"data_loader.rewards.verifiers.{name} has no effect: the rows are graded by "
                f"{', '.join(sorted(used))}. To use it, name it in dataset.verifier or in the rows."
            )


def warn_of_unasked_math_format(config: RewardConfig, dataset: PromptDataset) -> None:
    """Warns of a source whose right replies `math` would mostly miss, which leaves a run waiting for a batch."""
    math_names = _names_graded_by_math(config, dataset.verifier_rows)
    if not math_names:
        return
    read: Counter[str] = Counter()
    asking: set[str] = set()
    for row in dataset.rows():
        if math_names.isdisjoint(row.verifiers) or row.source in asking or read[row.source] >= _PROMPTS_TO_READ:
            continue
        read[row.source] += 1
        # The request may come from the chat template, so the row's own messages are not enough.
        if _ASKS_FOR_MATH_FORMAT.search(dataset.renderer.text(row.messages, row.where)):
            asking.add(row.source)
    if silent := [source for source in read if source not in asking]:
        sources = ", ".join(silent[:5]) + (f" and {len(silent) - 5} more" if len(silent) > 5 else "")
        log.warning(
            f"The verifier math looks for a \\boxed{{}} or an 'Answer:' line, and the prompts of {sources} ask for "
            "neither. Unless the model writes them unasked, set --dataset.verifier=gsm8k to grade a reply's last "
            "number, or ask for a box with --dataset.system_prompt. Either needs a new --save-folder."
        )


def _names_graded_by_math(config: RewardConfig, names: Iterable[str]) -> set[str]:
    """A name may stand for the built-in `math` without being it, and "math" may stand for the user's own code."""
    definitions = read_definitions(config.verifiers)
    found = set()
    for name in names:
        verifier = resolve(name, definitions)
        if implementation_of(verifier, definitions.get(verifier, VerifierSettings())) == "math":
            found.add(name)
    return found
