"""One spelling for the many ways in which an answer is typed: LaTeX, Unicode, Markdown and plain text.

The result is LaTeX without fonts, sizes or math delimiters. Each word that was set as text stands in a `\\text{}` of
its own, and a degree mark is `°`.
"""

import functools
import re
import unicodedata

GREEK_LETTERS = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|upsilon|phi|chi|psi|omega"
)

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "‐": "-", "⁄": "/", "∕": "/", "∗": "*", "′": "'", "’": "'", "″": "''", "º": "°", "∶": ":"}
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "±": r"\pm ", "∓": r"\mp ", "∞": r"\infty "}
    | {"√": r"\sqrt ", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]", "≈": r"\approx ", "∈": r"\in ", "∪": r"\cup "}
    | {"∩": r"\cap ", "∅": r"\{\}", "Ø": r"\{\}", "⌀": r"\{\}", "ℝ": r"\mathbb{R}", "⟨": "(", "⟩": ")", "、": ","}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ", "⩽": "≤", "⩾": "≥", "。": "."}
    | dict.fromkeys("€£¥￥₹\u200b")
)
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿⁱˣ]+")
_SUBSCRIPTS = re.compile("[₀-₉ₙ]+")
_FRACTION_SIGN = re.compile("[¼-¾⅐-⅞]")
_SLASHED_FRACTION = re.compile("([⁰¹²³⁴-⁹]+)[⁄/]([₀-₉]+)")

_COMMAND_SYNONYMS = {
    name: spelling
    for spelling, names in {
        "": "left right middle big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr Biggl Biggr limits "
        "displaystyle textstyle scriptstyle tiny scriptsize footnotesize small normalsize large Large LARGE huge Huge "
        "bf it sf tt em bfseries boldmath pounds euro yen",
        " ": "quad qquad enspace thinspace space",
        r"\frac": "dfrac tfrac cfrac nicefrac sfrac",
        r"\binom": "dbinom tbinom",
        r"\overline": "bar",
        r"\{\}": "emptyset varnothing empty O",
        r"\{": "lbrace",
        r"\}": "rbrace",
        r"\setminus": "backslash smallsetminus",
        r"\epsilon": "varepsilon",
        r"\phi": "varphi",
        r"\theta": "vartheta",
        r"\cdot": "ast",
        "...": "dots ldots cdots",
        "(": "langle",
        ")": "rangle",
        "[": "lbrack",
        "]": "rbrack",
        "|": "vert lvert rvert mid",
        "/": "div",
        ":": "colon",
        "<": "lt",
        ">": "gt",
        "≤": "le leq leqslant leqq",
        "≥": "ge geq geqslant geqq",
        "≠": "ne neq",
        "°": "degree textdegree",
        " i": "imath",
    }.items()
    for name in names.split()
}
_COMMAND = re.compile(r"\\\\|\\([a-zA-Z]+)")

_TEXT_FONTS = "text|textrm|textbf|textit|textsf|texttt|textnormal|textup|emph|mathrm|mbox|hbox"
_MATH_FONTS = "mathbf|mathit|mathsf|mathtt|mathnormal|boldsymbol|bm|pmb|bold|underline|uline|boxed|fbox|framebox"
_FONT = re.compile(rf"\\(?:{_TEXT_FONTS}|{_MATH_FONTS}|rm)")
_FONT_PIECE = re.compile(
    rf"(?P<text>\\(?:{_TEXT_FONTS}) ?\{{|\{{ ?\\rm(?![a-z]))"
    rf"|(?P<math>\\(?:{_MATH_FONTS}) ?\{{)"
    rf"|(?P<unbraced>\\(?:{_TEXT_FONTS}|{_MATH_FONTS}|rm)(?![a-zA-Z]) ?)"
    r"|\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\\.|(?P<word>[^\W\d_]+)|[\d ]+|."
)

_ALREADY_TIDY = re.compile(r"-?(?:\d+(?:[./]\d+)?|\\frac\{\d+\}\{\d+\})", re.ASCII)  # most answers
_NAME_START, _NAME_END = r"(?<![\\a-zA-Z])", r"(?![a-zA-Z])"


def _rules(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_LAYOUT = _rules(
    (r"(?<=\d)(?:\{,\}|,\\!) *(?=\d{3}(?!\d))", ""),  # marked as a thousands separator
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\!\s*|`|\\(?:left|right)\.", ""),
    # What only decorates its argument becomes a font, and goes with the fonts.
    (r"\\(?:text)?color(?:box)?\s*(?:\[\w+\])?\{[#\w!,. ]*\}\s*(?=\{)|\\bbox(?:\[[^\]]*\])?", r"\\mathbf"),
    (r"\\math(?:bb|cal|frak|scr)(?=\s*\{\s*[-\d])", r"\\mathbf"),
    (r"\\color\s*(?:\[\w+\])?\{[#\w!,. ]*\}", ""),
    (r"(?<!\\)\\[,;: ]|\\hspace\{[^{}]*\}|~|\s", " "),
    (r"\\operatorname ?\{([a-zA-Z]+)\}", r"\\\1 "),
)
_PLAIN_TEXT = _rules(
    (r"^[ *_\"]+|(?<![\^*_])[ *_\"]+\.? *$", ""),  # Markdown's emphasis, or quotation marks
    (r"^'(.+)'$", r"\1"),
    (r"\b(?:np|numpy|math|sympy)\.(?=[a-z])", ""),
    (r"\*\*", "^"),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r"(?<= )!=", "≠"),
    (r"\+/-", r"\\pm "),
    (r"(?<=\d) ?x ?(?=10 ?\^)", r"\\times "),
    (rf"{_NAME_START}(?:[Ii]nf(?:inity)?|oo){_NAME_END}", r"\\infty "),
    (rf"{_NAME_START}(?:pi|Pi|PI){_NAME_END}", r"\\pi "),
    (rf"{_NAME_START}log(2|10)(?=\()", r"\\log_{\1}"),
    (rf"{_NAME_START}cbrt{_NAME_END}", r"\\sqrt[3]"),
    (rf"{_NAME_START}(alpha|beta|gamma|delta|theta|lambda|sigma|omega|phi|sqrt){_NAME_END}", r"\\\1 "),
    (rf"{_NAME_START}((?:arc)?(?:sin|cos|tan|cot)h?|log|ln|exp){_NAME_END}(?= ?[\w(\\^{{])", r"\\\1 "),
    (rf"{_NAME_START}(sec|csc|abs|floor|ceil|min|max|gcd|lcm)(?=\()", r"\\\1"),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\}|°|\{°\})|(?<=\d) ?\\circ(?! ?\w)", "°"),
    (r"\^ ?(?:\\prime|\{ ?\\prime ?\})", "'"),
    (r"\^ ?\{ ?\\prime ?\\prime ?\}", "''"),
)
_AFTER_FONTS = _rules(
    (r"\\?%|\\text\{percent\}|\bpercent\b", "%"),
    (r"\\text\{(?:or|或)\}|\bor\b|或|\\vee\b", r"\\lor "),
    (r"\\text\{(?:and|和)\}|\band\b|\\wedge\b", r"\\land "),
    (r"(?<=\d)(?:\^\{(?:st|nd|rd|th|\\text\{(?:st|nd|rd|th)\})\}|(?:st|nd|rd|th)\b|\\text\{(?:st|nd|rd|th)\})", ""),
    (r" {2,}", " "),
    (r"\{\}(?=°)", ""),
    # Numbers: 5 000, the mixed number 1 4/5, and each way of marking the digits that repeat.
    (r"(?<![\d.^_])([1-9]\d{0,2}) (\d{3})(?: (\d{3}))?(?: (\d{3}))?(?: (\d{3}))?(?![\d/^])", r"\1\2\3\4\5"),
    (r"(?<![\w.^/])(\d+) (\d+)/(\d+)(?![\d.^])", r"\1\\frac{\2}{\3}"),
    (r"(\.\d*) ?\\dot ?\{?(\d)\}? ?(\d*) ?(?:\\dot ?(?:\{(\d)\}|(\d)))?", r"\1\\overline{\2\3\4\5}"),
    (r"(\.\d*) ?\\overline ?(?:\{ ?(\d+) ?\}|(\d+))", r"\1\\overline{\2\3}"),
    (r"(?<=\d)\.\((\d+)\)", r".\\overline{\1}"),
)


@functools.lru_cache(maxsize=4096)
def tidy(answer: str) -> str:
    """The answer in one spelling, without a closing full stop or a currency mark."""
    if _ALREADY_TIDY.fullmatch(answer):
        return answer
    if not answer.isascii():
        answer = _unicode_as_latex(answer)
    if "\\begin" not in answer:  # outside a matrix, two backslashes before a name were escaped once too often
        answer = re.sub(r"\\\\(?=[a-zA-Z]{2})", r"\\", answer)
    answer = _rewrite(answer, _LAYOUT)
    answer = _COMMAND.sub(lambda command: _COMMAND_SYNONYMS.get(command[1], command[0]), answer)
    answer = _rewrite(answer, _PLAIN_TEXT)
    answer = _rewrite(_without_fonts(answer), _AFTER_FONTS).strip()
    return answer if answer.endswith("..") else answer.removesuffix(".").strip()


def _rewrite(text: str, rules: list[tuple[re.Pattern[str], str]]) -> str:
    for pattern, replacement in rules:
        if pattern.search(text):  # much quicker than a substitution that finds nothing
            text = pattern.sub(replacement, text)
    return text


def _unicode_as_latex(text: str) -> str:
    # NFKC turns wide and styled characters into plain ones. It would also turn 2⁵ into 25, so those are marked first.
    text = _SLASHED_FRACTION.sub(
        lambda match: unicodedata.normalize("NFKC", rf"\frac{{{match[1]}}}{{{match[2]}}}"), text
    )
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text)
    text = _SUBSCRIPTS.sub(r"_{\g<0>}", text)
    text = _FRACTION_SIGN.sub(_fraction_sign_as_latex, text)
    text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)
    text = re.sub("(?:\\d[\u0304\u0305])+", lambda digits: rf"\overline{{{digits[0][::2]}}}", text)
    return re.sub("(?<![α-ωΑ-Ω])[α-ωΑ-Ω](?![α-ωΑ-Ω]{2})", _greek_letter_as_latex, text)


def _fraction_sign_as_latex(sign: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", sign[0]).split("⁄")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _greek_letter_as_latex(letter: re.Match[str]) -> str:
    name = unicodedata.name(letter[0], "").rpartition(" ")[2].lower().replace("lamda", "lambda")
    return f"\\{name.title() if letter[0].isupper() else name} "


def _without_fonts(text: str) -> str:
    """Drops font commands with their braces, however they nest, and marks each word that was set as text."""
    if not _FONT.search(text):
        return text
    pieces: list[str] = []
    open_groups: list[tuple[str, bool]] = []  # for each: what its closing brace becomes, and whether it holds text
    for piece in _FONT_PIECE.finditer(text):
        in_text = bool(open_groups) and open_groups[-1][1]
        if piece.lastgroup in ("text", "math"):
            is_argument = bool(pieces) and pieces[-1] in ("^", "_", r"\sqrt")
            pieces.append("{" if is_argument else "")
            open_groups.append(("}" if is_argument else "", in_text or piece.lastgroup == "text"))
        elif piece[0] == "{":
            pieces.append("{")
            open_groups.append(("}", in_text))
        elif piece[0] == "}" and open_groups:
            pieces.append(open_groups.pop()[0])
        elif piece.lastgroup == "word" and in_text:
            pieces.append(rf"\text{{{piece[0]}}}")
        elif piece.lastgroup == "word" and re.search(r"\\[a-zA-Z]+$", "".join(pieces[-3:])):
            pieces.append(" " + piece[0])  # or \pi\mathbf{r} would become \pir
        elif piece.lastgroup != "unbraced":
            pieces.append(piece[0])
    return "".join(pieces)


def without_text_marks(answer: str) -> str:
    """A tidy answer as it would be read aloud: `3 \\text{cm}` gives `3 cm`."""
    return re.sub(r"\\text\{([^{}]*)\}", r"\1", answer)


def spelling(answer: str) -> str:
    """A tidy answer without the spaces and braces that carry no meaning."""
    answer = re.sub(r"(?<=[\^_])\{(\w)\}(?!\d)", r"\1", without_text_marks(answer))
    answer = re.sub(r"\\pmod ?\{(\w+)\}", r"\\pmod \1", answer)
    answer = re.sub(r"(\\[a-zA-Z]+) (?=[a-zA-Z])", r"\1{}", answer)
    return re.sub(r"(?<![\d,]) |(?<=\d) (?!\d)|(?<=,) (?!\d{3})", "", answer)
