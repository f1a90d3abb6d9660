"""The outermost structure of a tidy answer: a list, a tuple, an equation and so on. Its members stay text."""

import itertools
import re
from dataclasses import dataclass
from typing import Literal

from olmo_rl.rewards.equivalence.notation import without_text_marks
from olmo_rl.rewards.equivalence.plain import GROUPED_DIGITS


@dataclass(frozen=True)
class Collection:
    """Members in no particular order: `1, 2`, `\\{1, 2\\}` or `(0, 1) \\cup (2, 3)`."""

    kind: Literal["list", "set", "union"]
    members: tuple[str, ...]


@dataclass(frozen=True)
class Bracketed:
    """A tuple or an interval, which look the same."""

    brackets: str
    members: tuple[str, ...]


@dataclass(frozen=True)
class Matrix:
    rows: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Ratio:
    terms: tuple[str, ...]


@dataclass(frozen=True)
class Equation:
    sides: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    left: str
    sign: str
    """One of <, ≤ and ≠: a > b is kept as b < a."""
    right: str


@dataclass(frozen=True)
class Inequalities:
    """Comparisons that all hold, as in a chain."""

    comparisons: tuple[Comparison, ...]


Shape = Collection | Bracketed | Matrix | Ratio | Equation | Inequalities | str
"""A string is a single value."""

_BRACKET = re.compile(r"\\\\|(?P<open>\\begin\{\w+\}|\\\{|[(\[{])|(?P<close>\\end\{\w+\}|\\\}|[)\]}])")
_SEPARATOR = r",? ?\\l(?:or|and)\b|,"
_THOUSANDS = re.compile(rf"(?<![\d,.^_]){GROUPED_DIGITS}(?!,\d)")
_RELATION = r"[=<>≤≥≠]|\\in\b|\\approx\b"
_PLUS_OR_MINUS = re.compile(r"\\(pm|mp)(?![a-zA-Z])")
_NAME = re.compile(r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\w|_\{[^{}]*\})?'*")
_EMPTY_SET = re.compile(r"(?i)\{ ?\}|(?:the )?(?:empty|null) set|empty|no solutions?")
_MATRIX = re.compile(
    r"(?P<factor>[^\[(]*?)[\[(]? ?\\begin\{(?:[pbB]?matrix|array\} ?\{[lcr ]*)\}(?P<cells>.*)\\end\{\w+\} ?[\])]?"
)


def top_level(text: str) -> str:
    """The text with whatever is inside brackets blanked out, so that a search finds only what is outside them."""
    visible, depth, position = [], 0, 0
    for bracket in _BRACKET.finditer(text):
        if bracket.lastgroup == "open":
            if depth == 0:
                visible.append(text[position : bracket.end()])
                position = bracket.end()
            depth += 1
        elif bracket.lastgroup == "close" and depth > 0:
            depth -= 1
            if depth == 0:
                visible.append("\0" * (bracket.start() - position))
                position = bracket.start()
    visible.append("\0" * (len(text) - position) if depth else text[position:])
    return "".join(visible)


def split(text: str, separator: str) -> tuple[tuple[str, ...], list[str]]:
    """The pieces between the separators that are outside all brackets, and those separators."""
    pieces, separators, position = [], [], 0
    for match in re.finditer(separator, top_level(text)):
        pieces.append(text[position : match.start()].strip())
        separators.append(match[0])
        position = match.end()
    return (*pieces, text[position:].strip()), separators


def is_name(text: str) -> bool:
    """Whether it is one variable, such as `x`, `a_1` or `\\theta`."""
    return _NAME.fullmatch(without_text_marks(text)) is not None


def read_shape(text: str, *, commas_group_digits: bool = True) -> Shape:
    """Splits at the loosest mark that the text has. `1,000` is one number unless `commas_group_digits` is off."""
    if not re.search(r"^\{|[,;:=<>≤≥≠]|\\(?:\{|begin|pm|mp|lor|land|in|approx|cup)|set|[Ee]mpty|solution", text):
        return text
    if commas_group_digits:
        text = _without_thousands_separators(text)
    for read in (_read_list, _read_relation, _read_union, _read_ratio, _read_matrix, _read_brackets):
        if (shape := read(text)) is not None:
            return shape
    return Collection("set", ()) if _EMPTY_SET.fullmatch(without_text_marks(text)) else text


def _without_thousands_separators(text: str) -> str:
    for number in reversed(list(_THOUSANDS.finditer(top_level(text)))):
        text = text[: number.start()] + number[0].replace(",", "") + text[number.end() :]
    return text


def _read_list(text: str) -> Shape | None:
    groups, _ = split(text, ";")
    if len(groups) > 1:  # 1, 2; 3, 4 is two pairs
        return Collection("list", tuple(f"({group})" if "," in top_level(group) else group for group in groups))
    members, separators = split(text, _SEPARATOR)
    if separators and all("land" in separator for separator in separators):
        parts = [part for member in members if isinstance(part := _read_relation(member), Inequalities)]
        if len(parts) == len(members):
            return Inequalities(tuple(comparison for part in parts for comparison in part.comparisons))
    members = _with_both_signs(members)
    return Collection("list", members) if len(members) > 1 else None


def _with_both_signs(members: tuple[str, ...]) -> tuple[str, ...]:
    """Writes out each ±. Several are independent, unless a ∓ ties them together. A set writes out its own."""
    written_out = []
    for member in members:
        marks = _PLUS_OR_MINUS.findall(member)
        if not marks or len(marks) > 4 or "\\{" in member:
            written_out.append(member)
            continue
        choices = list(itertools.product("+-", repeat=len(marks)))
        if "mp" in marks:
            choices = [tuple("+" if mark == plus else "-" for mark in marks) for plus in ("pm", "mp")]
        for signs in choices:
            signed = member
            for sign in signs:
                signed = _PLUS_OR_MINUS.sub(sign, signed, count=1)
            written_out.append(signed)
    return tuple(written_out)


def _read_relation(text: str) -> Shape | None:
    sides, signs = split(text, _RELATION)
    if not signs:
        return None
    if signs[-1] == "\\approx" and sides[-2] and not is_name(sides[-2]):  # the exact value counts, not its rounding
        return read_shape(text[: top_level(text).rindex("\\approx")].strip())
    if set(signs) <= {"=", "\\in", "\\approx"}:
        return Equation(sides)
    comparisons = []
    for left, sign, right in zip(sides, signs, sides[1:], strict=False):
        if sign in "<≤≠":
            comparisons.append(Comparison(left, sign, right))
        elif sign in ">≥":
            comparisons.append(Comparison(right, "<" if sign == ">" else "≤", left))
        else:
            return text
    return Inequalities(tuple(comparisons))


def _read_union(text: str) -> Shape | None:
    members, _ = split(text, r"\\cup\b|(?<=[)\]]) ?U ?(?=[(\[])")
    return Collection("union", members) if len(members) > 1 else None


def _read_ratio(text: str) -> Shape | None:
    terms, _ = split(text, ":")
    return Ratio(terms) if len(terms) > 1 else None


def _read_matrix(text: str) -> Shape | None:
    match = _MATRIX.fullmatch(text)
    if match is None or "\\begin" in match["cells"] or re.search(r".[+-]", top_level(match["factor"].strip())):
        return None
    factor = match["factor"].strip()
    rows = []
    for row in split(match["cells"], r"\\\\(?:\[\0*\])?")[0]:
        if row:
            rows.append(tuple(f"{factor}({cell})" if factor else cell for cell in split(row, "&")[0]))
    return Matrix(tuple(rows))


def _read_brackets(text: str) -> Shape | None:
    match = re.fullmatch(r"(\\\{|[(\[{])(\0*)(\\\}|[)\]}])", top_level(text))
    if match is None:
        return None
    inside = text[match.start(2) : match.end(2)].strip()
    if ", " in inside:  # (2,100) is a pair, and so is (2,100, 3)
        inside = _without_thousands_separators(inside)
    members, _ = split(inside, f"{_SEPARATOR}|;")
    if match[1] == "\\{" or (match[1] == "{" and len(members) > 1):
        (name, *condition), _ = split(inside, "[|:]")
        if len(condition) == 1 and is_name(name.removesuffix("\\mathbb{R}").strip().removesuffix("\\in").strip()):
            return read_shape(condition[0])  # \{x | x > 0\}
        return Collection("set", _with_both_signs(members) if inside else ())
    if len(members) == 1:
        return read_shape(inside) if match[1] == "{" and inside else None
    # No interval holds an infinite end, whichever bracket is written there.
    opening = "(" if members[0].replace(" ", "") == "-\\infty" else match[1]
    closing = ")" if members[-1].lstrip("+ ") == "\\infty" else match[3]
    return Bracketed(opening + closing, members)


_CHOICE = re.compile(
    r"(?:\((?P<letter>[A-H])\)[.:]?(?: |(?=[\w\\-]))|\((?P<small>[a-e])\) (?![+-])|(?P<bare>[A-H])[.:)] )"
    r"(?P<value>[^+*/^=,].*)"
)


def read_choice(text: str) -> tuple[str, str] | None:
    """A multiple-choice answer as its letter and the value that follows it, which may be empty: `(B) 12`."""
    text = re.sub(r"(?i)^(?:\\text\{)?(?:option|choice)\}? ", "", text)
    text = re.sub(r"^\\text\{([A-Ha-e])\}(?= \d|$)", r"(\1)", text)  # set as text, a letter is no variable
    text = re.sub(r"^(\(?)\\text\{([A-Ha-e])\}", r"\1\2", text)
    if alone := re.fullmatch(r"\(([A-Ha-e])\)|([A-H])\)?", text):
        return (alone[1] or alone[2]).upper(), ""
    match = _CHOICE.fullmatch(text)
    if match is None:
        return None
    value = match["value"].strip()
    if re.search(r"(?<![\w\\])(?:[A-H](?:[.:)]|$)|\([a-e]\))|^\\(?:lor|land|cdot|times)", without_text_marks(value)):
        return None  # it names a second choice
    return (match["letter"] or match["small"] or match["bare"]).upper(), value
