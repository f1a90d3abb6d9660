"""A config while it is being written, with an account of what became of each flag."""

from typing import Any

from olmo_rl.recipes.open_instruct.parse import Flags


class Draft:
    """Each method takes flags by their current names."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self.data: dict[str, Any] = {}
        """The config, as a file holds it."""
        self.keys: dict[str, list[str]] = {}
        """The keys that each flag has set."""
        self.changes: list[tuple[str, str]] = []
        """The flags under which the run will not be the original's, each with the difference."""
        self.notes: dict[str, str] = {}
        """What else there is to say of a flag."""

    def set(self, key: str, value: Any, *flags: str) -> None:
        """None leaves the key at olmo-rl's default."""
        if value is not None:
            self.set_or_null(key, value, *flags)

    def set_or_null(self, key: str, value: Any, *flags: str) -> None:
        """For a key whose default is not null."""
        *sections, last = key.split(".")
        place = self.data
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
        self.credit(key, *flags)

    def credit(self, key: str, *flags: str) -> None:
        for flag in flags:
            if key not in self.keys.setdefault(flag, []):
                self.keys[flag].append(key)

    def change(self, flag: str, difference: str) -> None:
        self.changes.append((flag, difference))

    def note(self, flag: str, text: str) -> None:
        self.notes[flag] = text

    def refuse(self, flag: str, problem: str) -> None:
        """The conversion will fail, once every section has had its say."""
        self.flags.complain(self.flags.spelling(flag), problem)
