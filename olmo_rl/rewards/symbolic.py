"""Whether two pieces of LaTeX have the same value, by math-verify. It can hang, so only a worker imports this."""

import functools
import logging
import re
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

# It warns that its own time limit is off. That one cannot interrupt C code; the pool's can.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its own removal of units would read 2m as 2, and 5 \text{ million} as 5.
_NORMALIZATION = LatexNormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
)
_EXTRACTION = [LatexExtractionConfig(normalization_config=_NORMALIZATION)]
_DECIMAL = re.compile(r"(\d*)\.(?=\d|\\overline\{\d+\})(\d*)(?:\\overline\{(\d+)\})?")


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, digits, repeating = decimal[1] or "0", decimal[2], decimal[3]
    top, bottom = int(whole + digits), 10 ** len(digits)
    if repeating:
        top, bottom = int(whole + digits + repeating) - top, bottom * (10 ** len(repeating) - 1)
    fraction = f"\\frac{{{top}}}{{{bottom}}}"
    return f"{{{fraction}}}" if decimal.string[: decimal.start()].endswith("^") else fraction


def _both_signs(latex: str) -> str:
    """A list with each ± written out, as the parser cannot do inside a fraction."""
    items = latex.removeprefix("\\{").removesuffix("\\}").split(",")
    if "\\pm" not in latex or any(item.count("\\pm") > 1 or item.count("(") != item.count(")") for item in items):
        return latex
    return ", ".join(dict.fromkeys(item.replace("\\pm", sign) for item in items for sign in "+-"))


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    # As fractions, decimals are compared exactly; math-verify would round them to six places.
    latex = _both_signs(_DECIMAL.sub(_as_fraction, latex))
    parsed = parse(f"${latex}$", _EXTRACTION, "no_fallback", "first_match", parsing_timeout=None, raise_on_error=True)
    return parsed[0] if parsed else None


def _is_enormous(number: Any) -> bool:
    """Whether it holds a power or a factorial that nothing could compute. Inner ones are looked at first."""
    for part in sympy.postorder_traversal(number):
        if isinstance(part, sympy.factorial) or (part.is_Pow and abs(part.base.evalf()) not in (0, 1.0)):
            size = abs(part.args[-1].evalf())
            if size.is_comparable and size > 1e7:
                return True
    return False


def _differ_in_value(first: Any, second: Any) -> bool:
    """Judges by relative size. math-verify takes any two tiny numbers for equal, and is slow to say no."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (first, second)):
        return False
    if first.has(sympy.UnevaluatedExpr) or second.has(sympy.UnevaluatedExpr):  # percentages have rules of their own
        return False
    if _is_enormous(first) or _is_enormous(second):
        return first != second  # as written
    first, second = first.evalf(30), second.evalf(30)
    if first in (sympy.nan, sympy.zoo) or second in (sympy.nan, sympy.zoo):
        return True
    if not (first.is_Float and second.is_Float and first.is_comparable and second.is_comparable):
        return False
    return bool(abs(first - second) > 1e-20 * abs(first))


@functools.lru_cache(maxsize=1024)
def equivalent(answer: str, reference: str) -> bool:
    given, wanted = _parse(answer), _parse(reference)
    if given is None or wanted is None or _differ_in_value(given, wanted):
        return False
    return verify(wanted, given, numeric_precision=200, timeout_seconds=None, raise_on_error=True)


def warm_up() -> None:
    """Pays for the parser's tables and SymPy's lazy imports, which are no sample's fault."""
    equivalent(r"\frac{x^2 - 1}{\sqrt{4}}", r"(x + 1)(x - 1) / 2")
