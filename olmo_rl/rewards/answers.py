"""Finding a completion's final answer, and reading it if it is a plain number.

A policy may write anything, so each search here takes time in proportion to the text.
"""

import re
from fractions import Fraction

MAX_ANSWER_SIZE = 1000
"""A longer answer is right only if it is the reference, letter for letter."""

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LABEL = re.compile(r"(?i)answer[*_ ]{0,4}[:：]")
_WRAPPER = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|bm|boldsymbol)\s*\{([^{}]*)\}")
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)(?![a-zA-Z])|\\!\s*|[€£¥]", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\{,\}", ","),
        (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|°|\\degree", ""),
        (r"\\?%|\\text\{ *percent *\}|\bpercent\b", r"\\%"),
        (r"√\s*(\d+)", r"\\sqrt{\1}"),
        (r"(?<=\d)(?:\^\{(?:\\text\{)?(?:st|nd|rd|th)\}+|(?:st|nd|rd|th)\b|\\text\{(?:st|nd|rd|th)\})", ""),
        (r" {2,}", " "),
        (r"^ ?(-?\d+) (\d+)/(\d+) ?$", r"\1\\frac{\2}{\3}"),
        (r"^ ?(-?[\d.]+)(?:E|e(?=\d|[+-]\d\d))\+?(-?\d+) ?$", r"\1\\times 10^{\2}"),  # 2e-1 may be algebra
    )
]
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": "\\times ", "·": "\\cdot ", "π": "\\pi ", "∞": "\\infty ", "²": "^2", "³": "^3"}
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
)
_UNIT = re.compile(
    r"(?<=[\d})i])(?: ?\\(?:text|textrm|mathrm|mbox) ?\{([a-zA-Z ./-]+)(?:\^\d)?\}"
    r"| ((?:[a-z]{3,}|[cmk]m|[mk]g|ft|ml|sq)(?:[ /][a-z]+){0,3}))(?:\^\d|\^\{\d\})?$"
)
# Words that change a number's value, or hedge it.
_NOT_A_UNIT = re.compile(
    r"(?i)\b(?:or|and|not|to|than|maybe|plus|minus|times|over|point|squared|cubed|factorial|root|sqrt|pi|[ie]|[ap]\.?m"
    r"|sin|cos|tan|log|abc|xyz|dozen|half|halves|third|quarter|hundred|thousand|[a-z]+illion|[a-z]*[^n]th)s?\b"
)
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|[1-9]\d{0,2}(?: \d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_PLAIN = re.compile(
    rf"([+-]?) ?(?:({_DECIMAL})(?: ?/ ?({_DECIMAL}))?|\\frac ?(?:\{{(-?\d+)\}}|(\d)) ?(?:\{{(-?\d+)\}}|(\d)))", re.ASCII
)
_IN_PROSE = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\\frac\{\d+\}\{\d+\}|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?|(?<![\w.])\.\d+)"
)


def answer_element(text: str) -> str | None:
    """What is inside the <answer> element that directly follows the last </think>."""
    _, thought, rest = text.rpartition("</think>")
    inside, closed, _ = rest.lstrip().partition("</answer>")
    return inside.removeprefix("<answer>") if thought and closed and inside.startswith("<answer>") else None


def conclusion(text: str) -> tuple[str, bool]:
    """The part that counts: what follows the thinking, or else its last <answer> element, and whether it is that."""
    text = text.rpartition("</think>")[2]
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    return (inside, True) if opened and closed else (text, False)


def final_answer(text: str) -> str | None:
    """The last box; with no box, the last "Answer:" line, or all of an <answer> element."""
    text, is_element = conclusion(text)
    if box := _BOX.match(text, max(text.rfind("\\boxed"), text.rfind("\\fbox"), 0)):
        return _box_content(text, box.end())
    if labels := [label.end() for label in _ANSWER_LABEL.finditer(text)]:
        line = text[labels[-1] :].lstrip("*_ \t\r\n")
        closer = {"\\[": "\\]", "$$": "$$"}.get(line[:2])  # display math may take several lines
        line = (line[2:].partition(closer) if closer else line.partition("\n"))[0].replace("**", "").strip()
        return re.sub(r"(?i)^the (final )?answer is:?| I hope it is correct\.?$", "", line).strip() or None
    return text.strip() or None if is_element else None


def _box_content(text: str, start: int) -> str | None:
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]+", text[start : start + MAX_ANSWER_SIZE])
        return bare[0] if bare else None
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip() or None
    return None


def last_number(text: str) -> str | None:
    text = conclusion(text)[0].replace("−", "-").replace("{,}", ",").replace(",\\!", ",").replace("\\$", "$")
    numbers = _IN_PROSE.findall(text.replace("\\dfrac", "\\frac"))
    return numbers[-1].replace("$", "") if numbers else None


def tidy(answer: str) -> str:
    """The answer in one spelling, without math delimiters, a closing full stop, or a currency, degree or unit mark."""
    answer = answer.translate(_SYMBOLS)
    for pattern, replacement in _SPELLINGS:
        answer = pattern.sub(replacement, answer)
    answer = answer.strip().removesuffix(".").strip()
    if whole := _WRAPPER.fullmatch(answer):
        inside = whole[1].strip()
        answer = inside.removesuffix(".") if any(map(str.isdigit, inside)) else answer
    for _ in range(2):  # as in 5 \text{ square} \text{ feet}
        unit = _UNIT.search(answer)
        if unit and re.search(r"\d|\\pi", answer[: unit.start()]) and not _NOT_A_UNIT.search(unit[1] or unit[2]):
            answer = answer[: unit.start()].strip()
    return answer


def plain_number(answer: str) -> Fraction | None:
    """The exact value of a tidy integer, decimal or fraction."""
    match = _PLAIN.fullmatch(answer) if len(answer) <= MAX_ANSWER_SIZE else None
    if match is None:
        return None
    top, bottom = (
        Fraction(part.replace(",", "").replace(" ", ""))
        for part in (match[2] or match[4] or match[5], match[3] or match[6] or match[7] or "1")
    )
    return (-top if match[1] == "-" else top) / bottom if bottom else None


def spelling(answer: str) -> str:
    """A tidy answer without the fonts, spaces and capitals that carry no meaning."""
    is_text = _WRAPPER.fullmatch(answer)
    answer = " ".join(_WRAPPER.sub(r"\1", answer).split())
    answer = re.sub(r"^\(([A-Za-z])\)$", r"\1", answer)
    is_words = re.fullmatch(r"[^\W\d_]{2,}( [^\W\d_]+)*", answer) and (is_text or len(answer) > 2)
    if is_words or re.fullmatch(r"(?i)\d+(:\d\d)? *[ap]\.?m\.?", answer):
        answer = answer.lower().replace(".", "")
    return re.sub(r"(?<![\d,]) |(?<=\d) (?!\d)|(?<=,) (?!\d{3})", "", answer)


def vote(answer: str | None) -> str | None:
    """A key that the usual spellings of one answer share."""
    if answer is None or len(answer) > MAX_ANSWER_SIZE:
        return answer and answer[:MAX_ANSWER_SIZE]
    answer = tidy(answer).removesuffix("\\%").strip()
    number = plain_number(answer)
    return spelling(answer) if number is None else str(number)
