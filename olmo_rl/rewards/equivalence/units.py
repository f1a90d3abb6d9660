"""Telling a unit, which grading ignores, from the other things that may follow a number.

Any noun can be a unit (12 points, 6 paths), so no list can hold them all. The words that change a number's value or
hedge it are few, and it is those that are listed.
"""

import re

from olmo_rl.rewards.equivalence.plain import is_word

_CHANGES_THE_VALUE = re.compile(
    r"(?i)(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]{3,5}teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ieth)|hundred|thousand|[a-z]+illion|lakh|crore|dozen|gross"
    r"|half|halve|third|quarter|(?:fif|eigh|nin|twelf)th)(?:th)?(?:s|es)?"
    r"|not|than|least|most|maybe|perhaps|if|unless|except|either|plus|minus|negative|over|divided|multiplied"
    r"|doubled|tripled|halved|twice|factorial|root|power|choose|mod|modulo|base|repeating|recurring|permille"
    r"|sin|cos|tan|log|ln|[ap]m"
    r"|.*(?:[万亿萬億兆百十半不非成折]|千(?![克米瓦焦卡帕])|分之|以[上下]|至[少多]|的).*"
)
_ONE_LETTER_UNITS = "acdghlmstuACFHJKLNSTVW"
# Without a font, short runs of letters are variables, but for these.
_SHORT_UNITS = frozenset(
    {
        "cm",
        "mm",
        "km",
        "in",
        "nm",
        "kg",
        "ml",
        "mL",
        "ft",
        "yd",
        "sq",
        "cu",
        "lb",
        "lbs",
        "oz",
        "Hz",
        "kHz",
        "MHz",
        "eV",
    }
    | {"hr", "hrs", "min", "sec", "mph", "kph", "rpm", "deg", "rad", "mol", "gal", "erg", "kWh", "USD", "per", "pts"}
    | {"day", "men", "man", "ton", "way", "cup", "egg", "box", "boy", "car", "pen", "row", "set", "yen", "ohm", "old"}
)

_WORD = r"(?:\\(?:mu|Omega|AA)\b|\\text\{[^\W\d_]+\}|(?<![\\a-zA-Z])[^\W\d_]++)"
_POWER = r"(?:\^(?:-?\d|\{-?\d\}))?"
_UNIT = re.compile(rf"(?:° ?[CFK]?|'{{1,2}})$|°? ?\(?{_WORD}{_POWER}(?:(?:[ /.-]|\\cdot)*{_WORD}{_POWER})*\.?\)?$")
_END_OF_NUMBER = re.compile(r"(?:[\d})!%]|\\pi|(?<![a-zA-Z])i)(?![\d}])")


def split_unit(quantity: str) -> tuple[str, str]:
    """A tidy quantity as its number and its unit or degree mark, which may be empty."""
    if not re.search(r"[°']|[^\W\d_](?<!\\frac)(?![a-zA-Z])", quantity):
        return quantity, ""
    for end in _END_OF_NUMBER.finditer(quantity):
        number, rest = quantity[: end.end()], quantity[end.end() :]
        unit = rest.strip()
        if not _UNIT.fullmatch(unit) or not re.search(r"\d|\\pi", number) or unit.count("(") != unit.count(")"):
            continue
        if unit.startswith("'") and not number[-1].isdigit():  # a derivative, not feet
            continue
        if unit.startswith("°") and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", number):  # part of the angle
            continue
        if re.fullmatch(r"° ?[CFK]?|'+", unit) or _names_a_unit(unit, is_spaced=rest != unit or unit[0] == "°"):
            return number.strip(), unit
    return quantity, ""


def _names_a_unit(unit: str, is_spaced: bool) -> bool:
    if is_spaced and re.fullmatch(rf"(?:k?m|ft)/[sh]{_POWER}|(?:\\text\{{[kM]\}} ?)?\\Omega|\\AA", unit):
        return True
    names = re.findall(r"(\\text\{|\\)?([^\W\d_]+)", unit)
    words = [word for mark, word in names if mark != "\\"]
    if not words:
        return False
    # These are operators in "5 squared" and "3 times x", and not in "5 feet squared" and "3 times".
    if words[0] in ("squared", "cubed", "to") or "".join(words).lower() in ("am", "pm"):
        return False
    if words[0] in ("times", "point") and len(words) > 1 and words[1] not in ("a", "per", "each", "as", "daily"):
        return False
    for position, (mark, word) in enumerate(names):
        if mark == "\\":
            continue
        if _CHANGES_THE_VALUE.fullmatch(word):
            return False
        if mark or not word.isascii():
            is_unit = len(word) > 1 or not word.isascii() or word in _ONE_LETTER_UNITS
        else:
            continues_a_phrase = position > 0 and word in ("a", "an", "of", "in", "s", "h", "m")
            is_unit = is_spaced and (word in _SHORT_UNITS or continues_a_phrase or _is_noun(word))
        if not is_unit:
            return False
    return True


def _is_noun(letters: str) -> bool:
    """Factors are usually written in the order of the alphabet, as in `abxy`. Few nouns are, but for their plural."""
    in_order = list(letters) == sorted(letters) and not letters.endswith(("s", "t"))
    return len(letters) > 3 and is_word(letters) and not in_order
