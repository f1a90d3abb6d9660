"""The comparisons that need SymPy. Each takes tidy text, and says no to what it cannot read.

Some inputs keep SymPy busy for ever, so this runs only in a worker process that can be stopped.
"""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import ParamSpec

import sympy
from sympy import Expr

from olmo_rl.rewards import clock
from olmo_rl.rewards.equivalence.formulas import UnreadableError, read_formula
from olmo_rl.rewards.equivalence.identity import are_identical
from olmo_rl.rewards.equivalence.shapes import Bracketed, Collection, Equation, Inequalities, is_name, read_shape, split
from olmo_rl.rewards.equivalence.units import split_unit

Arguments = ParamSpec("Arguments")

_CALCULUS = re.compile(r"\\(?:sum|prod|int|lim|det)(?![a-zA-Z])|vmatrix")
_RELATIONS = {"<": sympy.Lt, "≤": sympy.Le, "≠": sympy.Ne}


def _no_if_unreadable(compare: Callable[Arguments, bool]) -> Callable[Arguments, bool]:
    """SymPy raises these for a value that makes no sense, such as the interval from 1 to i. That is a wrong answer."""

    @functools.wraps(compare)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> bool:
        try:
            return compare(*args, **kwargs)
        except (ValueError, TypeError, ArithmeticError, NotImplementedError, sympy.PolynomialError):
            return False

    return guarded


@functools.lru_cache(maxsize=1024)
def _value(text: str) -> Expr:
    return _read_calculus(text) if _CALCULUS.search(text) else read_formula(text)


def _read_calculus(text: str) -> Expr:
    """Sums, integrals, limits and determinants are rare in answers, and left to math-verify's parser."""
    with clock.untimed():
        from math_verify import LatexExtractionConfig, parse
    # It warns that its own time limit is off. That one cannot interrupt C code; the worker's can.
    logging.getLogger("math_verify").setLevel(logging.ERROR)

    parsed = parse(f"${text}$", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)
    if not parsed or not isinstance(parsed[0], Expr):
        raise UnreadableError(text)
    value = sympy.nsimplify(parsed[0], rational=True).doit()
    return value.xreplace({symbol: sympy.Symbol(symbol.name, real=True) for symbol in value.free_symbols})


@_no_if_unreadable
def same_formula(answer: str, reference: str, scale: Fraction = Fraction(1)) -> bool:
    """Whether the answer, times `scale`, is the reference."""
    return are_identical(_value(answer) * sympy.Rational(scale), _value(reference))


@_no_if_unreadable
def never_equal(first: str, second: str) -> bool:
    """Whether the two differ by a constant other than 0."""
    difference = _value(first) - _value(second)
    if difference.free_symbols:
        difference = sympy.expand_mul(difference)
    return difference.is_number and not are_identical(_value(first), _value(second))


@_no_if_unreadable
def same_ratio(given: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether one list of terms is a multiple of the other."""
    terms, wanted_terms = ([_value(split_unit(term)[0]) for term in side] for side in (given, wanted))
    if len(terms) != len(wanted_terms):
        return False
    pivot = next((index for index, term in enumerate(wanted_terms) if term != 0), None)
    if pivot is None or terms[pivot] == 0:
        return False
    pairs = zip(terms, wanted_terms, strict=True)
    return all(are_identical(term / terms[pivot], other / wanted_terms[pivot]) for term, other in pairs)


@_no_if_unreadable
def same_relation(given: Sequence[str], wanted: Sequence[str], *, is_ordered: bool) -> bool:
    """Whether two pairs of sides say the same, once terms are moved across and both sides are multiplied.

    With `is_ordered` they are inequalities, which only a positive factor leaves as they are.
    """
    gap, wanted_gap = (_value(right) - _value(left) for left, right in (given, wanted))
    if not is_ordered:
        gap, wanted_gap = gap.as_numer_denom()[0], wanted_gap.as_numer_denom()[0]
    if not gap.free_symbols or gap.free_symbols != wanted_gap.free_symbols:
        return False
    variables = sorted(gap.free_symbols, key=str)
    point = {variable: sympy.Rational(10 + 7 * index, 13) for index, variable in enumerate(variables)}
    factor = gap.subs(point) / wanted_gap.subs(point)
    if factor.is_zero or factor.has(sympy.nan, sympy.zoo) or (is_ordered and not factor.is_positive):
        return False
    return are_identical(gap, factor * wanted_gap)


@_no_if_unreadable
def same_set(answer: str, reference: str) -> bool:
    """Whether the two describe the same set of real numbers."""
    given, wanted = _real_set(answer), _real_set(reference)
    return given == wanted or given.symmetric_difference(wanted).is_empty is True


def _real_set(text: str) -> sympy.Set:
    shape = read_shape(text)
    match shape:
        case Equation([_, members]):  # x \in [0, 1]
            return _real_set(members)
        case Collection("set", members):
            return sympy.FiniteSet(*map(_value, members))
        case Collection(kind, members) if kind == "union" or all(re.search("[<>≤≥]", member) for member in members):
            return sympy.Union(*map(_real_set, members))
        case Bracketed(brackets, [start, end]) if _value(start) < _value(end):
            return sympy.Interval(_value(start), _value(end), brackets[0] == "(", brackets[1] == ")")
        case Inequalities(comparisons) if all(is_name(each.left) != is_name(each.right) for each in comparisons):
            conditions = [_RELATIONS[each.sign](_value(each.left), _value(each.right)) for each in comparisons]
            return sympy.And(*conditions).as_set()
        case "\\mathbb{R}":
            return sympy.Interval(-sympy.oo, sympy.oo)
    parts, operators = split(text, r"\\cap\b|\\setminus\b|-(?= ?\\\{)")
    if not operators:
        raise UnreadableError(text)
    members = _real_set(parts[0])
    for operator, part in zip(operators, parts[1:], strict=True):
        members = members & _real_set(part) if operator == "\\cap" else members - _real_set(part)
    return members


def warm_up() -> None:
    """Pays for SymPy's lazy imports."""
    same_formula(r"\frac{x^2 - 1}{\sqrt{8}} + \sin 1", r"(x + 1)(x - 1) / 2")
