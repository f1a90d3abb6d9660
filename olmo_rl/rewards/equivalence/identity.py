"""Whether two SymPy expressions are the same number, or the same function of their variables.

Simplifying is slow and often inconclusive. So what does not cancel by itself is evaluated at two precisions: a true
difference, however small, comes out the same both times, and rounding noise does not.
"""

import random

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from olmo_rl.rewards.equivalence.operations import bits

Point = dict[sympy.Symbol, sympy.Rational]

MAX_DIGITS = 20_000
_STEP_FUNCTIONS = (sympy.floor, sympy.ceiling, sympy.Mod, sympy.Min, sympy.Max)


def are_identical(given: Expr, wanted: Expr) -> bool:
    if given == wanted:
        return True
    if given.has(sympy.oo, -sympy.oo) or wanted.has(sympy.oo, -sympy.oo):
        return False
    given, wanted = _with_unknowns_as_variables(given, wanted)
    difference = given - wanted
    if difference.is_Rational:
        return difference == 0
    points = _points(given, wanted)
    compared = 0
    for point in points:
        are_real = [_is_defined(side, point) for side in (given, wanted)]
        if all(are_real):
            compared += 1
            if not _vanishes(difference, wanted, point):
                return False
        elif any(are_real) and difference.has(sympy.Abs):  # ln x is not ln|x|, though √x√y is √(xy)
            return False
    return compared > 1 or len(points) == 1 or all(_vanishes(difference, wanted, point) for point in points[:3])


def _with_unknowns_as_variables(given: Expr, wanted: Expr) -> tuple[Expr, Expr]:
    """f(x) has no value to sample, and samples could miss the steps of ⌊x/1000⌋. Each becomes a variable."""
    variables: dict[tuple[object, ...], Expr] = {}

    def is_unknown(part: Expr) -> bool:
        return isinstance(part, AppliedUndef) or (isinstance(part, _STEP_FUNCTIONS) and bool(part.free_symbols))

    def as_variable(call: Expr) -> Expr:
        key = (call.func, *(sympy.expand_mul(argument) for argument in call.args))
        return variables.setdefault(key, sympy.Symbol(f"unknown {len(variables)}", real=True))

    return given.replace(is_unknown, as_variable), wanted.replace(is_unknown, as_variable)


def _points(given: Expr, wanted: Expr) -> list[Point]:
    """Always the same ones. Where a sign can matter, as under a root, they cover both signs and many sizes."""
    variables = sorted(given.free_symbols | wanted.free_symbols, key=str)
    if not variables:
        return [{}]
    generator = random.Random(0)

    def draw(scale: int, signs: tuple[int, ...]) -> Point:
        sizes = {variable: sympy.Rational(generator.randrange(100, 997), 997) for variable in variables}
        return {variable: generator.choice(signs) * scale * size for variable, size in sizes.items()}

    points = [draw(1, (1,)), draw(3, (1,)), draw(5, (1,)), draw(3, (-1,))]
    if _restrictions(given) or _restrictions(wanted) or (given - wanted).has(sympy.Abs, sympy.asin, sympy.acos):
        for scale in (1, 1, 3, 3, 10, 10, 10**2, 10**5):
            points += [draw(scale, (1,)), draw(scale, (-1,)), draw(scale, (1, -1))]
    return points


def _restrictions(value: Expr) -> list[Expr]:
    """What must be positive for it to be real: the variable parts under roots and in logarithms."""
    parts = [power.base for power in value.atoms(sympy.Pow) if not power.exp.is_integer]
    parts += [logarithm.args[0] for logarithm in value.atoms(sympy.log)]
    return [part for part in parts if part.free_symbols]


def _is_defined(value: Expr, point: Point) -> bool:
    return not any(_evaluate(part, point, 15).is_negative for part in _restrictions(value))


def _evaluate(value: Expr, point: Point, digits: int) -> Expr:
    floats = {variable: sympy.Float(number, digits) for variable, number in point.items()}
    return value.xreplace(floats).evalf(digits, maxn=digits)


def _vanishes(difference: Expr, wanted: Expr, point: Point) -> bool:
    # A hidden difference can be as small as a power of the numbers in it, or as e to the minus one of them.
    largest = max((abs(number) for number in difference.atoms(sympy.Rational)), default=0)
    enough_digits = 60 + 2 * bits(difference) + (int(largest) if largest < 5000 else 0)
    for digits in (15, min(enough_digits, MAX_DIGITS)):
        rough, fine = _evaluate(difference, point, digits), _evaluate(difference, point, 2 * digits)
        if not (fine.is_number and fine.is_finite and rough.is_finite):
            return False
        if abs(rough - fine) < abs(fine) / 10**6:
            return False
    size = max(abs(_evaluate(wanted, point, 15)), 1)
    return enough_digits <= MAX_DIGITS and bool(abs(fine) < size / sympy.Integer(10) ** enough_digits)
