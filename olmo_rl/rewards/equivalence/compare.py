"""Matching an answer with its reference, shape by shape and member by member.

The two are not treated alike. The reference says which form is wanted: `x + y = 5` may answer `5`, but `5` does not
answer `x + y = 5`.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

from olmo_rl.rewards import clock
from olmo_rl.rewards.equivalence.notation import spelling, tidy, without_text_marks
from olmo_rl.rewards.equivalence.plain import MAX_ANSWER_SIZE, plain_number, time_of_day, words
from olmo_rl.rewards.equivalence.shapes import (
    Bracketed,
    Collection,
    Comparison,
    Equation,
    Inequalities,
    Matrix,
    Ratio,
    Shape,
    is_name,
    read_choice,
    read_shape,
)
from olmo_rl.rewards.equivalence.units import split_unit

Member = TypeVar("Member")

_IN_A_BASE = re.compile(r"\(?(-?[\dA-F.]+)\)?(?:_\{?(\d+)\}?)?")
_SET_OF_REALS = re.compile(r"\\(?:cup|cap|setminus|mathbb\{R\})|[<>≤≥≠]")


@functools.cache
def _symbolic() -> Any:
    """Importing SymPy takes a second, which most runs never need, and which is no sample's fault."""
    with clock.untimed():
        from olmo_rl.rewards.equivalence import symbolic

        symbolic.warm_up()
    return symbolic


def same_value(answer: str, reference: str) -> bool:
    """Whether the answer has exactly the reference's value, in whatever notation either is written."""
    if answer == reference or max(len(answer), len(reference)) > MAX_ANSWER_SIZE:
        return answer == reference
    if all(text.isascii() and text.isdigit() for text in (answer, reference)):
        return int(answer) == int(reference)
    return _same_answer(answer, reference)


@functools.lru_cache(maxsize=4096)
def _same_answer(answer: str, reference: str) -> bool:
    answer, reference = tidy(answer), tidy(reference)
    numbers = split_unit(answer)[0], split_unit(reference)[0]
    if all(plain_number(number) is not None for number in numbers):
        return _same_number(*numbers)
    try:
        return _same_choice(answer, reference) or _same(answer, reference)
    except RecursionError:  # hundreds of nested brackets
        return False


def _same_choice(answer: str, reference: str) -> bool:
    """`(B) 12` answers both `B` and `12`. Where both sides give a letter, or both a value, those must agree."""
    given, wanted = read_choice(answer), read_choice(reference)
    if given and wanted:
        return given[0] == wanted[0] and (not given[1] or not wanted[1] or _same(given[1], wanted[1]))
    if given:
        return _same(given[1], reference)
    return wanted is not None and _same(answer, wanted[1])


def _same(answer: str, reference: str) -> bool:
    if not answer or not reference:
        return False
    if spelling(answer) == spelling(reference):
        return True
    if (verdict := _same_time(answer, reference)) is not None:
        return verdict
    given, wanted = read_shape(answer), read_shape(reference)
    if _same_shape(given, wanted):
        return True
    if isinstance(given, str) != isinstance(wanted, str) and "," in answer and "," in reference:
        # Beside a list, 100,200 is two numbers.
        given, wanted = (read_shape(text, commas_group_digits=False) for text in (answer, reference))
        if _same_shape(given, wanted):
            return True
    if re.search("[<>≤≥≠]", answer) and not answer.startswith("\\{"):
        return False  # an inequality does not answer an interval, because it could be the question repeated
    return _SET_OF_REALS.search(answer + reference) is not None and _symbolic().same_set(answer, reference)


def _same_time(answer: str, reference: str) -> bool | None:
    """None if they are not times of day. 4:40 and 3:30 are, although they are equal as ratios."""
    given, wanted = time_of_day(answer), time_of_day(reference)
    if given and wanted:
        in_lowest_terms = math.gcd(*map(int, re.findall(r"\d+", reference))) == 1  # as a ratio would be given
        return given[0] == wanted[0] if given[1] or wanted[1] or not in_lowest_terms else None
    surely_one_time = any(time and time[1] for time in (given, wanted))
    return False if surely_one_time and "=" not in answer + reference else None


def _same_shape(given: Shape, wanted: Shape) -> bool:
    match given, wanted:
        case str(), str():
            return _same_quantity(given, wanted)
        case Equation(), Equation():
            return _holds(given) and _same_equation(given, wanted)
        case Equation(), _:
            return _holds(given) and _same_shape(read_shape(_result(given)), wanted)
        case _, Equation():
            return _states_a_result(wanted) and _same_shape(given, read_shape(_result(wanted)))
        case Collection("set", [member]), str():
            return _same(member, wanted)
        case str(), Collection("set", [member]):
            return _same(given, member)
        case Collection("set", [member]), Bracketed():
            return _same_shape(read_shape(member), wanted)
        case Bracketed(), Collection("set", [member]):
            return _same_shape(given, read_shape(member))
        case Collection(), Collection():
            return _same_collection(given, wanted)
        case Bracketed(), Bracketed():
            brackets_agree = given.brackets == wanted.brackets or len(wanted.members) > 2
            return brackets_agree and _same_in_order(given.members, wanted.members)
        case (Collection("list", members), Bracketed(brackets, others)) | (
            Bracketed(brackets, members),
            Collection("list", others),
        ):
            return (brackets == "()" or len(members) > 2) and _same_in_order(members, others)
        case Matrix(), Matrix():
            return len(given.rows) == len(wanted.rows) and all(map(_same_in_order, given.rows, wanted.rows))
        case Inequalities(), Inequalities():
            return _can_be_paired(given.comparisons, wanted.comparisons, _same_comparison)
        case Ratio(), Ratio():
            return _same_in_order(given.terms, wanted.terms) or _symbolic().same_ratio(given.terms, wanted.terms)
        case Ratio([top, bottom]), str():
            return _same_quantity(rf"\frac{{{top}}}{{{bottom}}}", wanted)
        case str(), Ratio([top, bottom]):
            return _same_quantity(given, rf"\frac{{{top}}}{{{bottom}}}")
    return False


def _same_in_order(given: Sequence[str], wanted: Sequence[str]) -> bool:
    return len(given) == len(wanted) and all(map(_same, given, wanted))


def _can_be_paired(given: Sequence[Member], wanted: Sequence[Member], same: Callable[[Member, Member], bool]) -> bool:
    if len(given) != len(wanted):
        return False
    unpaired = list(wanted)
    for member in given:
        partner = next((other for other in unpaired if same(member, other)), None)
        if partner is None:
            return False
        unpaired.remove(partner)
    return True


def _same_collection(given: Collection, wanted: Collection) -> bool:
    kinds = {given.kind, wanted.kind}
    if "set" not in kinds:
        return len(kinds) == 1 and _can_be_paired(given.members, wanted.members, _same)
    # In a set, a member that is written twice counts once.
    return (
        "union" not in kinds
        and all(any(_same(member, other) for other in wanted.members) for member in given.members)
        and all(any(_same(member, other) for member in given.members) for other in wanted.members)
    )


def _same_comparison(given: Comparison, wanted: Comparison) -> bool:
    if given.sign != wanted.sign:
        return False
    sides, wanted_sides = (given.left, given.right), (wanted.left, wanted.right)
    if _same_in_order(sides, wanted_sides):
        return True
    return _symbolic().same_relation(sides, wanted_sides, is_ordered=given.sign != "≠")


def _result(equation: Equation) -> str:
    """Its last side, unless that only names the number before it, as in `5 = x`."""
    before, last = equation.sides[-2:]
    return before if is_name(last) and before and not _has_variables(before) else last


def _has_variables(text: str) -> bool:
    return re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", text)) is not None


def _states_a_result(equation: Equation) -> bool:
    """True of `x = 5`, `f(2) = 5` and `2 + 3 = 5`. In `2x + y = 5` the whole equation is the answer."""
    left = re.sub(r"_\w|_\{[^{}]*\}|(?<=[a-zA-Z'])\([^()]*\)", "", without_text_marks(equation.sides[0]))
    return not _has_variables(left) or not re.search(r"[\d+-]", left)


def _holds(equation: Equation) -> bool:
    """False if two of its sides cannot be equal, whatever the variables are."""
    for first, second in itertools.combinations(equation.sides, 2):
        if is_name(first) or is_name(second) or _same(first, second):
            continue
        (number, unit), (other_number, other_unit) = split_unit(first), split_unit(second)
        if unit and other_unit and unit != other_unit:  # 1 m = 100 cm
            continue
        if "°" in (unit, other_unit):  # 30° = π/6
            number, other_number = (text.replace("°", r"\cdot\pi/180") for text in (first, second))
        if _symbolic().never_equal(number, other_number):
            return False
    return True


def _same_equation(given: Equation, wanted: Equation) -> bool:
    names, wanted_names = ({spelling(side) for side in each.sides if is_name(side)} for each in (given, wanted))
    if max(len(given.sides), len(wanted.sides)) > 2 and max(len(names), len(wanted_names)) > 1:  # a = b = 1
        values, wanted_values = ([side for side in each.sides if not is_name(side)] for each in (given, wanted))
        return names == wanted_names and _same_in_order(values[-1:], wanted_values[-1:])
    sides, wanted_sides = (given.sides[0], given.sides[-1]), (wanted.sides[0], wanted.sides[-1])
    if _same_in_order(sides, wanted_sides) or _same_in_order(sides[::-1], wanted_sides):
        return True
    return _symbolic().same_relation(sides, wanted_sides, is_ordered=False)


def _same_quantity(answer: str, reference: str) -> bool:
    """Two single values, each of which may have a unit or a percent sign."""
    given_words, wanted_words = words(answer), words(reference)
    if given_words and wanted_words:
        return given_words == wanted_words
    if (given_words or wanted_words) and all(without_text_marks(text).isalpha() for text in (answer, reference)):
        return False
    given, wanted = split_unit(answer)[0], split_unit(reference)[0]
    # 35% is 35, with its mark ignored, and it is 0.35.
    scale = Fraction(100) ** (wanted.endswith("%") - given.endswith("%"))
    given, wanted = given.removesuffix("%").strip(), wanted.removesuffix("%").strip()
    return _same_number(given, wanted) or (scale != 1 and _same_number(given, wanted, scale))


def _same_number(answer: str, reference: str, scale: Fraction = Fraction(1)) -> bool:
    """Whether the answer, times `scale`, is the reference."""
    given, wanted = plain_number(answer), plain_number(reference)
    if given is not None and wanted is not None:
        # A reference with this many digits went through a float, which cannot hold 1/3.
        digits = re.fullmatch(r"-?(\d*)\.(\d+)", reference)
        is_rounded = digits is not None and 15 <= len((digits[1] + digits[2]).strip("0")) <= 17
        return abs(given * scale - wanted) <= abs(wanted) / 10**14 if is_rounded else given * scale == wanted
    numeral, wanted_numeral = _IN_A_BASE.fullmatch(answer), _IN_A_BASE.fullmatch(reference)
    if numeral and wanted_numeral and (numeral[2] or wanted_numeral[2]) and re.search(r"\d", numeral[1]):
        # The question names the base, so 52 answers 52_8.
        return numeral[1] == wanted_numeral[1] and len({numeral[2], wanted_numeral[2]} - {None}) == 1
    # 2e-1 is 0.2, unless the other side shows that e is Euler's number here.
    if not any(re.search(r"(?<![\\a-zA-Z])e", text) for text in (answer, reference) if plain_number(text) is None):
        answer, reference = (re.sub(r"(?<=\d)e(?=[+-]\d+$)", "E", text) for text in (answer, reference))
    return _symbolic().same_formula(answer, reference, scale)
