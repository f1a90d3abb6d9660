"""A chat template as a config gives it: by name, as a file, or written out."""

import os
from collections.abc import Container, Mapping

from olmo_rl.chat.templates import TEMPLATES, is_template_source
from olmo_rl.data.text import read_text
from olmo_rl.errors import UsageError, suggest


def load_template(name: str | None, built_in: Mapping[str, str] = TEMPLATES) -> str | None:
    """The Jinja source. None stands for the tokenizer's own."""
    if name is None or is_template_source(name):
        return name
    if name in built_in:
        return built_in[name]
    if not os.path.isfile(os.path.expanduser(name)):
        raise UsageError(f"chat_template '{name}' is neither a file nor a built-in one. {suggest(name, built_in)}")
    template = read_text(name)
    if not template.strip():
        raise UsageError(f"The chat template {name} is empty.")
    return template


class NamesNoFile(Container[str]):
    """The values of a `chat_template` field that are no path, so that a job does not look for their file."""

    def __init__(self, built_in: Container[str] = TEMPLATES) -> None:
        self._built_in = built_in

    def __contains__(self, text: object) -> bool:
        return text in self._built_in or is_template_source(str(text))
