"""The answers that need no algebra: numbers, words and times of day. Each function takes a tidy answer."""

import functools
import re
from fractions import Fraction

from olmo_rl.rewards.equivalence.notation import without_text_marks

MAX_ANSWER_SIZE = 1000
"""A longer answer is right only if it is the reference, letter for letter."""

GROUPED_DIGITS = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)"
DECIMAL = rf"(?:{GROUPED_DIGITS}|\d*)\.\d*\\overline\{{\d+\}}|(?:{GROUPED_DIGITS}|\d+)(?:\.\d*)?|\.\d+"

_NUMBER = re.compile(
    rf"(?P<sign>[+-]?) ?(?:(?P<decimal>{DECIMAL})"
    rf"(?: ?/ ?(?P<divisor>{DECIMAL})|[eE](?P<e>[+-]?\d{{1,3}})"
    r"| ?\\(?:times|cdot) ?10\^\{(?P<power>[+-]?\d{1,3})\})?"
    r"|(?:(?P<whole>\d+) ?)?\\frac ?(?P<top>\{-?\d+\}|\d) ?(?P<bottom>\{-?\d+\}|\d))",
    re.ASCII,
)
_TIME = re.compile(r"(?i)(\d\d?)(?: ?: ?([0-5]\d))?(?: ?: ?([0-5]\d))? ?(?:([ap])\.? ?m\.?)?", re.ASCII)


def decimal_value(decimal: str) -> Fraction:
    """The exact value of what matches `DECIMAL`."""
    if decimal.isdigit():
        return Fraction(int(decimal))
    digits, _, repeating = decimal.replace(",", "").removesuffix("}").partition("\\overline{")
    value = Fraction("0" + digits)
    if repeating:
        places = len(digits.partition(".")[2])
        value += Fraction(int(repeating), (10 ** len(repeating) - 1) * 10**places)
    return value


def is_mixed_number(top: Fraction | int, bottom: Fraction | int) -> bool:
    """Whether a fraction of these whole numbers is added to the integer before it, as in 3¼, and not multiplied."""
    return 0 < top < bottom


@functools.lru_cache(maxsize=4096)
def plain_number(answer: str) -> Fraction | None:
    """The exact value of an integer, a decimal, a fraction, a mixed number or scientific notation."""
    match = _NUMBER.fullmatch(answer) if len(answer) <= MAX_ANSWER_SIZE else None
    if match is None:
        return None
    if match["decimal"]:
        top, bottom = decimal_value(match["decimal"]), decimal_value(match["divisor"] or "1")
        if exponent := match["e"] or match["power"]:
            top *= Fraction(10) ** int(exponent)
    else:
        top, bottom = Fraction(int(match["top"].strip("{}"))), Fraction(int(match["bottom"].strip("{}")))
        if match["whole"]:
            if not is_mixed_number(top, bottom):
                return None
            top += int(match["whole"]) * bottom
    if bottom == 0:
        return None
    return -top / bottom if match["sign"] == "-" else top / bottom


def is_word(letters: str) -> bool:
    """Whether letters typed without a font are a word, like `tea`, and not a product, like `mgh`, `ab` or `xyz`."""
    lower = letters.lower()
    if not letters.isascii() or lower in ("no", "on", "up"):
        return True
    if len(letters) < 3 or letters not in (lower, letters.upper(), letters.title()):
        return False
    in_order = "".join(sorted(lower))
    are_usual_variables = "abcdefgh".startswith(in_order) or in_order in "uvwxyz" or in_order == "ijk"
    has_vowel = re.search("[aeiou]" if "x" in lower else "[aeiouy]", lower)
    return bool(has_vowel) and not are_usual_variables


def words(answer: str) -> str | None:
    """The answer as a key, if it is made of words or names: then its letters have an order, and are not factors."""
    text = without_text_marks(answer)
    if not re.fullmatch(r"[^\W\d_]+(?:(?:[ '-]|\. ?)[^\W\d_]+)*", text):
        return None
    runs = re.findall(r"[^\W\d_]+", text)
    if re.search(r"\\text\{\w\w", answer) or any(map(is_word, runs)):
        return "".join(runs).casefold()
    return text if text.isupper() and len(runs) == 1 and len(text) > 1 else None  # such as the path ACB


def time_of_day(answer: str) -> tuple[int, bool] | None:
    """Seconds since midnight, and whether it is surely a time: `4:30 p.m.` and `4:05` are, `4:30` may be a ratio."""
    match = _TIME.fullmatch(without_text_marks(answer))
    if match is None:
        return None
    hours, minutes, seconds, half = int(match[1]), match[2], match[3], match[4]
    if hours > (12 if half else 24) or not (half or minutes):
        return None
    if half:
        hours = hours % 12 + (12 if half.lower() == "p" else 0)
    is_padded = any(part and part.startswith("0") for part in (match[1], minutes, seconds))
    return hours * 3600 + int(minutes or 0) * 60 + int(seconds or 0), bool(half) or is_padded
