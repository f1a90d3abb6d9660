"""Finding evaluation problems in the training data, even inside other instructions or with other spacing."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from olmo_rl.data.dataset import PromptDataset
from olmo_rl.data.rows import Row

log = logging.getLogger(__name__)

RUN = 8
"""Problems are compared by runs of this many words and signs. A shorter problem must be a whole training prompt."""
SHARE = 0.9
"""A training prompt with this share of a problem's runs holds that problem."""


def _words(row: Row) -> list[str]:
    text = " ".join(message["content"] for message in row.messages if message["role"] == "user")
    return re.findall(r"[^\W\d_]+|\d+|[-+*/^=<>]", text.lower())


def _runs(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(RUN)), strict=False)


def warn_of_overlap(train: PromptDataset, sets: Mapping[str, PromptDataset]) -> dict[str, int]:
    """Warns of each set with problems that are also trained on, and returns how many each set has."""
    problems: list[tuple[str, str, int]] = []
    index: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for name, dataset in sets.items():
        texts = [_words(row) for row in dataset.rows()]
        # What all of a set's problems start or end with is its instructions.
        head = len(os.path.commonprefix(texts)) if len(texts) > 1 else 0
        tail = len(os.path.commonprefix([words[::-1] for words in texts])) if len(texts) > 1 else 0
        for row, words in zip(dataset.rows(), texts, strict=True):
            runs = set(_runs(words[head : len(words) - tail])) or {("", *words)}
            for run in runs:
                index[run].append(len(problems))
            problems.append((name, row.where, len(runs)))

    found: dict[int, str] = {}
    for row in train.rows() if problems else ():
        words = _words(row)
        shared = Counter(problem for run in index.keys() & [("", *words), *_runs(words)] for problem in index[run])
        for problem, count in shared.items():
            if count >= SHARE * problems[problem][2]:
                found.setdefault(problem, row.where)

    counts = {}
    for name, dataset in sets.items():
        leaked = sorted(problem for problem in found if problems[problem][0] == name)
        counts[name] = len(leaked)
        if leaked:
            row_name, twin = problems[leaked[0]][1], found[leaked[0]]
            example = f"Both read {row_name}." if row_name == twin else f"For example, {row_name} is in {twin}."
            log.warning(
                f"{len(leaked)} of the {len(dataset)} problems of the evaluation set '{name}' are also in the training "
                f"data, which inflates its scores. {example}"
            )
    return counts
