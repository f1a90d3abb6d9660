"""Reads a tidy formula as an exact SymPy expression.

The LaTeX parsers that we know of guess where a grader must not: they add `2(3)` up to 5, fold `R` into `r`, and skip
what they do not understand. This one knows the notation of answers, and refuses the rest.

    sum      = product {("+" | "-") product}
    product  = signed {("*" | "/" | "mod") signed}
    signed   = {"+" | "-"} factor {factor}            so 1/2x is 1/(2x)
    factor   = atom {"^" exponent | "!" | "°" | "%"}
"""

import re
from collections.abc import Callable
from fractions import Fraction

import sympy
from sympy import Expr

from olmo_rl.rewards.equivalence import operations
from olmo_rl.rewards.equivalence.notation import GREEK_LETTERS
from olmo_rl.rewards.equivalence.plain import DECIMAL, decimal_value, is_mixed_number

# Within a formula, 2e-1 is algebra. 2.5e-1, 1e-1, 2e5 and 2E-1 are numbers.
_SCIENTIFIC = r"(?:(?:\d*\.\d+|\d+\.|1)e[+-]?|\d+e|[\d.]*\d\.?E[+-]?)\d{1,4}(?![\d.])"
_TOKEN = re.compile(rf"{_SCIENTIFIC}|{DECIMAL}|\\text\{{[^{{}}]*\}}|\\[a-zA-Z]+|\\.|!!|\S")
_NUMBER = re.compile(r"\.?[0-9]|\.\\")
_GREEK = re.compile(rf"(?i)\\(?:{GREEK_LETTERS}|pi|ell|hbar)")

_GROUPS: dict[str, tuple[str, Callable[[Expr], Expr]]] = {
    "(": (")", lambda inside: inside),
    "[": ("]", lambda inside: inside),
    "{": ("}", lambda inside: inside),
    "|": ("|", sympy.Abs),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
}
_CONSTANTS = {r"\pi": sympy.pi, r"\infty": sympy.oo, "e": sympy.E, "i": sympy.I}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ACCENTS = (r"\overline", r"\vec", r"\hat", r"\tilde", r"\dot", r"\ddot", r"\mathcal", r"\mathbb")
_MULTIPLY, _MODULO = ("*", r"\cdot", r"\times"), (r"\bmod", r"\mod")
_ENDS_A_FACTOR = {"", "+", "-", "/", ",", ")", "]", "}", r"\rfloor", r"\rceil", r"\over", r"\choose"}
_ENDS_A_FACTOR |= {*_MULTIPLY, *_MODULO}


class UnreadableError(ValueError):
    """The text is not a formula that has a value."""


def read_formula(text: str) -> Expr:
    """The formula's value, with a real symbol for each variable. Raises `UnreadableError` if it has none."""
    reader = _Reader(text)
    try:
        value = reader.sum()
    except (ValueError, TypeError, ArithmeticError) as error:  # SymPy's too, as for the larger of 1 and i
        raise UnreadableError(text) from error
    if reader.peek() or value.has(sympy.nan, sympy.zoo, sympy.AccumBounds):
        raise UnreadableError(text)
    return value


def _is_number(token: str) -> bool:
    return _NUMBER.match(token) is not None


def _number(token: str) -> Expr:
    value = Fraction(token) if re.fullmatch(_SCIENTIFIC, token) else decimal_value(token)
    return sympy.Rational(value.numerator, value.denominator)


class _Reader:
    """Recursive descent: each method reads one rule of the grammar from the front of the tokens."""

    def __init__(self, text: str) -> None:
        self.tokens: list[str] = _TOKEN.findall(text)
        self.inside_bars = False
        self.inside_angle = False

    def peek(self) -> str:
        return self.tokens[0] if self.tokens else ""

    def take(self) -> str:
        if not self.tokens:
            raise UnreadableError("The formula ends too soon.")
        return self.tokens.pop(0)

    def accept(self, *options: str) -> str:
        return self.take() if self.peek() in options else ""

    def expect(self, token: str) -> None:
        if self.take() != token:
            raise UnreadableError(f"{token} is missing.")

    def sum(self) -> Expr:
        value = self.product()
        while self.peek() in ("+", "-"):
            value += self.product()
        if self.accept(r"\over"):
            return operations.divide(value, self.sum())
        if self.accept(r"\choose"):
            return operations.binomial(value, self.sum())
        return value

    def product(self) -> Expr:
        value = self.signed()
        while operator := self.accept("/", *_MULTIPLY, *_MODULO):
            if operator == "/":
                value = operations.divide(value, self.signed())
            elif operator in _MODULO:
                value = sympy.Mod(value, self.signed())
            else:
                value *= self.signed()
        return value

    def signed(self, *, stop_at_function: bool = False) -> Expr:
        if sign := self.accept("+", "-"):
            value = self.signed(stop_at_function=stop_at_function)
            return -value if sign == "-" else value
        value = self.factor()
        while self.starts_factor() and not (stop_at_function and self.peek()[1:] in operations.FUNCTIONS):
            value *= self.factor()
        return value

    def starts_factor(self) -> bool:
        return self.peek() not in _ENDS_A_FACTOR and not (self.peek() == "|" and self.inside_bars)

    def factor(self) -> Expr:
        value = self.atom()
        while mark := self.accept("^", "!", "!!", "°", "%"):
            if mark == "^":
                value = operations.power(value, self.exponent())
            elif mark == "%":
                value /= 100
            elif mark == "°":
                if _is_number(self.peek()):
                    value += self.minutes_of_arc()
                if self.inside_angle:  # elsewhere the mark is ignored, like any unit
                    value *= sympy.pi / 180
            else:
                value = operations.factorial(value, is_double=mark == "!!")
        return value

    def minutes_of_arc(self) -> Expr:
        minutes = _number(self.take())
        self.expect("'")
        return minutes / 60

    def exponent(self) -> Expr:
        """As people type it, and not as TeX sets it: `2^10` and `10^-3` need no braces."""
        if sign := self.accept("+", "-"):
            return -self.exponent() if sign == "-" else self.exponent()
        value = self.argument()
        return operations.power(value, self.exponent()) if self.accept("^") else value

    def argument(self, *, one_digit: bool = False) -> Expr:
        """What a command applies to: a group in braces or a single thing, as in `\\frac\\pi2`."""
        token = self.peek()
        if one_digit and token.isdigit() and len(token) > 1:
            self.tokens[:1] = [token[0], token[1:]]
        if _is_number(token):
            return _number(self.take())
        if token.isalpha():
            return self.variable(self.take(), may_be_function=False)
        return self.atom()

    def atom(self) -> Expr:
        token = self.take()
        if _is_number(token):
            return self.number(token)
        if token in _GROUPS:
            closing, function = _GROUPS[token]
            outer, self.inside_bars = self.inside_bars, token == "|"
            inside = self.sum()
            self.expect(closing)
            self.inside_bars = outer
            return function(inside)
        if token == r"\frac":
            return operations.divide(self.argument(one_digit=True), self.argument())
        if token == r"\binom":
            return operations.binomial(self.argument(one_digit=True), self.argument())
        if token == r"\sqrt":
            degree = self.atom() if self.peek() == "[" else sympy.Integer(2)
            return operations.power(self.argument(), operations.divide(sympy.Integer(1), degree))
        if token.startswith("\\") and token[1:] in operations.FUNCTIONS:
            return self.function(token[1:])
        if token == r"\Gamma" and self.peek() == "(":
            return operations.factorial(self.atom() - 1)
        if token in _ACCENTS:
            return self.variable(f"{token} {self.label()}")
        if token.startswith(r"\text{"):
            word = token.removeprefix(r"\text{").removesuffix("}")
            if word.lower() in _SCALES:
                return sympy.Integer(_SCALES[word.lower()])
            return self.variable(word.lower() if len(word) > 1 else word)
        if token.isalpha() or token in _CONSTANTS or _GREEK.fullmatch(token):
            return self.variable(token)
        raise UnreadableError(f"{token} is not known.")

    def number(self, token: str) -> Expr:
        if _is_number(self.peek()):
            raise UnreadableError("Two numbers stand side by side.")
        fraction = re.match(
            r"\\frac (?:\{ (\d+) \} |(\d) ?)(?:\{ (\d+) \}|(\d+))(?! \^|[\d.])", " ".join(self.tokens[:8])
        )
        if token.isdigit() and fraction:
            top, bottom = int(fraction[1] or fraction[2]), int(fraction[3] or fraction[4])
            if is_mixed_number(top, bottom):
                return _number(token) + self.atom()
        return _number(token)

    def label(self) -> str:
        """The text of a subscript, or of what an accent stands over. It is part of a name, and has no value."""
        pieces = [self.take()]
        while pieces.count("{") > pieces.count("}"):
            pieces.append(self.take())
        return re.sub(r"\\text|[{}]", "", "".join(pieces))

    def variable(self, name: str, *, may_be_function: bool = True) -> Expr:
        subscript = primes = ""
        while mark := self.accept("_", "'"):
            if mark == "_":
                subscript += "_" + self.label()
            else:
                primes += mark
        name += subscript + primes
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        # n(n + 1) is a product. f(n + 1), y'(0) and u(t) are values of functions.
        has_simple_argument = self.tokens[2:3] in ([")"], [","])
        if may_be_function and self.peek() == "(" and (name == "f" or primes or has_simple_argument):
            return sympy.Function(name)(*self.arguments())
        return sympy.Symbol(name, real=True)

    def arguments(self) -> list[Expr]:
        self.expect("(")
        values = [self.sum()]
        while self.accept(","):
            values.append(self.sum())
        self.expect(")")
        return values

    def function(self, name: str) -> Expr:
        base = exponent = None
        while mark := self.accept("_", "^"):
            if mark == "_":  # \log_28 is the logarithm of 8, and \log_10 8 is too
                base = self.argument(one_digit=len(self.tokens) < 2 or self.tokens[1] in _ENDS_A_FACTOR)
            else:
                exponent = self.exponent()
        if exponent == -1 and f"arc{name}" in operations.FUNCTIONS:
            name, exponent = f"arc{name}", None
        outer, self.inside_angle = self.inside_angle, name in operations.TAKES_AN_ANGLE
        if self.peek() == "(":
            values = self.arguments()
            if self.inside_angle and self.accept("°"):
                values[0] *= sympy.pi / 180
        elif self.peek() == "{":
            values = [self.factor()]
        else:
            values = [self.signed(stop_at_function=True)]  # \sin 2x \cos x
        self.inside_angle = outer
        if base is None:
            value = operations.FUNCTIONS[name](*values)
        elif name == "log" and len(values) == 1:
            value = sympy.log(values[0], base)
        else:
            raise UnreadableError(f"{name} takes no subscript.")
        return value if exponent is None else operations.power(value, exponent)
