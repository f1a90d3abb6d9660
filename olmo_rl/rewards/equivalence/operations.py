"""Arithmetic as a school problem means it, and safe for whatever a policy writes.

A value too large to compute, such as 9^9^9^9, stays an unknown function of its arguments. It then equals only itself.
"""

from collections.abc import Callable

import sympy
from sympy import Expr

MAX_BITS = 1 << 20
MAX_FACTORIAL = 20_000


def bits(value: Expr) -> int:
    """The length of the longest numerator or denominator in it."""
    return max((max(abs(number.p), number.q).bit_length() for number in value.atoms(sympy.Rational)), default=1)


def _exceeds(value: Expr, limit: float) -> bool:
    return bool(value.is_number and value.is_finite and abs(value.evalf()) > limit)


def divide(top: Expr, bottom: Expr) -> Expr:
    if bottom == 0:
        raise ZeroDivisionError
    return top / bottom


def power(base: Expr, exponent: Expr) -> Expr:
    """An odd root of a negative number is the real one, where SymPy would take a complex one."""
    if exponent.is_Rational and exponent.q % 2 == 1 and exponent.q > 1:
        is_negative = base.is_negative if base.is_number else base.could_extract_minus_sign()
        if is_negative:
            return (-1) ** (exponent.p % 2) * power(-base, exponent)
    if base not in (0, 1, -1, sympy.I, -sympy.I) and _exceeds(exponent, MAX_BITS / bits(base)):
        return sympy.Function("huge power")(base, exponent)
    return base**exponent


def factorial(value: Expr, *, is_double: bool = False) -> Expr:
    if _exceeds(value, MAX_FACTORIAL):
        return sympy.Function("huge factorial")(value, int(is_double))
    return sympy.factorial2(value) if is_double else sympy.factorial(value)


def binomial(top: Expr, bottom: Expr) -> Expr:
    if _exceeds(bottom, MAX_FACTORIAL) or (_exceeds(bottom, 100) and _exceeds(top, 1e9)):
        return sympy.Function("huge binomial")(top, bottom)
    return sympy.binomial(top, bottom)


TAKES_AN_ANGLE = ("sin", "cos", "tan", "cot", "sec", "csc")

FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "ln": sympy.log,
    "log": lambda value: sympy.log(value, 10),
    "lg": lambda value: sympy.log(value, 10),
    "exp": lambda value: power(sympy.E, value),
    "abs": sympy.Abs,
    "floor": sympy.floor,
    "ceil": sympy.ceiling,
    "min": sympy.Min,
    "max": sympy.Max,
    "gcd": lambda *values: sympy.gcd_list(values) if _are_integers(values) else sympy.Function("gcd")(*values),
    "lcm": lambda *values: sympy.lcm_list(values) if _are_integers(values) else sympy.Function("lcm")(*values),
}
for _name in (*TAKES_AN_ANGLE, "sinh", "cosh", "tanh", "coth"):
    FUNCTIONS[_name] = getattr(sympy, _name)
    FUNCTIONS[f"arc{_name}"] = getattr(sympy, f"a{_name}")


def _are_integers(values: tuple[Expr, ...]) -> bool:
    return all(value.is_Integer for value in values)
