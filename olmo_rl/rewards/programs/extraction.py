"""Finding the program in a completion."""

import re

from olmo_rl.rewards import answers
from olmo_rl.rewards.protocol import Attempt

PREFIX_COLUMN = "code_prefix"
"""A row's code that goes before the program, such as the imports and the signature that its prompt shows."""

_OPENING_FENCE = re.compile(r"([ \t]*+)[^`]*+`{3,}+[ \t]*+([\w+#.-]*+)[ \t]*")
_PYTHON = ("python", "python3", "py", "py3")


def find_program(attempt: Attempt) -> str | None:
    """The last fenced block of Python after the thinking, or else all of that text. None if there is nothing."""
    text = answers.conclusion(attempt.tagged_completion)[0]
    blocks = _fenced_blocks(text)
    # A bare block after the program is usually an example of its output.
    for wanted in (_PYTHON, ("",)):
        if found := [code for language, code in blocks if language in wanted]:
            text = found[-1]
            break
    if not text.strip():
        return None
    prefix = attempt.columns.get(PREFIX_COLUMN)
    return f"{prefix}\n{text}" if prefix else text.lstrip(" ")


def _fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Each block's language and code. The last may lack its closing fence, which a stop string can remove."""
    blocks = []
    opening = None
    lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if opening is None:
            opening, lines = _OPENING_FENCE.fullmatch(line), []
        elif line.rstrip().endswith("```") or line.lstrip().startswith("```"):
            blocks.append(_block(opening, [*lines, line.partition("```")[0]]))
            opening = None
        else:
            lines.append(line)
    if opening is not None and any(map(str.strip, lines)):
        blocks.append(_block(opening, lines))
    return blocks


def _block(opening: re.Match[str], lines: list[str]) -> tuple[str, str]:
    indent, language = opening[1], opening[2].lower()
    if not language and lines[0].strip().lower() in _PYTHON:  # The RL-Zero template shows it on a line of its own.
        language, lines = "python", lines[1:]
    if all(line.startswith(indent) or not line.strip() for line in lines):  # As in a Markdown list.
        lines = [line.removeprefix(indent) for line in lines]
    return language, "\n".join(lines)
