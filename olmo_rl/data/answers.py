"""A reference answer, in the form that `math`, `gsm8k` and `exact` compare."""

import numbers
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from olmo_rl.data.fields import LOST_BACKSLASH, clean_text, is_blank
from olmo_rl.data.records import Record, warn_once
from olmo_rl.errors import UsageError

# "2e-1" may be algebra, so an exponent counts only as spreadsheets and programs write it.
_NUMBER = re.compile(r"[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(E[+-]?\d{1,3}|e[+-]\d{2,3})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?(\d[\d.\s]*,\d+|\d{1,3}(\.\d{3}){2,}|\d{1,3}(\s\d{3})+)")
_PLACEHOLDER = re.compile(r"(?i)nan|null|#?n/a|#[a-z/0]+[!?]")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: "-", 0xA0: " ", 0x202F: " "}
_MONTH = "(jan|feb|mar|mär|apr|may|mai|jun|jul|aug|sep|oct|okt|nov|dec|dez)"
_DATE_IN_WORDS = re.compile(rf"(?i)\d\d?(-|\. ?){_MONTH}(-\d{{2,4}})?|{_MONTH}-\d{{1,4}}")
_DATE_IN_DIGITS = re.compile(r"(\d\d?([/.])\d\d?\2(19|20)\d\d|(19|20)\d\d-[01]\d-[0-3]\d)([ T][\d:]+)?")
_LARGE_IN_SHORT = re.compile(r"[+-]?\d(?:\.(?P<decimals>\d+))?E\+(?P<exponent>\d+)")
_SHORT_LOST_BACKSLASH = re.compile(r"\n[eui]\b|\r[a-z]|\t[a-z]")
_AS_TEXT = "Format the column as text, type the answer again, and save."


def as_answer(record: Record, value: Any, *, numeric: bool) -> str:
    """A reference answer as text. If `numeric`, every spelling of a number gives the same text."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if is_blank(value):
        raise UsageError(f"{record.where}: the answer is missing ({value!r}). Fill it in, or remove the row.")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, Fraction):
        return _plain(Decimal(str(value)))
    if not isinstance(value, str):
        raise UsageError(f"{record.where}: the answer must be one text or number, but it is {value!r:.60}.")
    is_solution = "####" in value or "\\boxed" in value
    if LOST_BACKSLASH.search(value) or (numeric and not is_solution and _SHORT_LOST_BACKSLASH.search(value[:40])):
        raise UsageError(f"{record.where}: the answer {value!r:.60} has lost a backslash. In JSON, write \\\\frac.")
    text = clean_text(record.where, value).strip()
    if not numeric:
        return text

    if re.search(r"(^|\s)####", text):  # GSM8K: a worked solution, then the answer
        text = text.rpartition("####")[2]
    text = text.translate(_FULL_WIDTH).strip()
    if not text or _PLACEHOLDER.fullmatch(text):
        raise UsageError(f"{record.where}: the answer is missing ({value!r:.60}). Fill it in, or remove the row.")
    if len(text) > 300 and "\\boxed" not in text:
        warn_once(record.where, "long", "the answer looks like a worked solution with no box, which nothing can match.")
    if _DATE_IN_WORDS.fullmatch(text) or (record.delimiter and _DATE_IN_DIGITS.fullmatch(text)):
        raise UsageError(
            f"{record.where}: the answer {text!r} is a date, which is what a spreadsheet makes of 1/2 or 3-4. "
            f"{_AS_TEXT} For a real date, use the verifier `exact`."
        )
    if record.delimiter:
        _check_number_in_table(record, text)
    if _NUMBER.fullmatch(text):
        return _plain(Decimal(text.replace(",", "")))
    return text


def _check_number_in_table(record: Record, text: str) -> None:
    if _DECIMAL_COMMA.fullmatch(text):
        advice = "Write a number with a decimal point and no thousands marks (1234.5), and a list with spaces (2, 5)."
        if record.delimiter == ";":  # as spreadsheets save a file where 2.5 is written 2,5
            raise UsageError(f"{record.where}: in a file with semicolons, the answer {text!r} is ambiguous. {advice}")
        if not _NUMBER.fullmatch(text):
            warn_once(record.where, "comma", f"the answer {text!r} is not read as having a decimal comma. {advice}")
    # Accounting formats write a negative number in these two ways.
    if re.fullmatch(r"[\d.,]*\d-", text):
        raise UsageError(f"{record.where}: the answer {text!r} has its sign last. Write -{text[:-1]}.")
    if re.fullmatch(r"\(\d+(\.\d+)?\)", text):
        warn_once(record.where, "brackets", f"the answer {text!r} is read as positive. If not, write -{text[1:-1]}.")
    # A spreadsheet saves a number of twelve digits or more as it shows it, with six of them.
    short = _LARGE_IN_SHORT.fullmatch(text.replace(",", "."))
    if short:
        decimals, exponent = len(short["decimals"] or ""), int(short["exponent"][:4])
        if exponent >= 11 and decimals < exponent:
            message = f"the answer {text!r} may be a long number that a spreadsheet has rounded. {_AS_TEXT}"
            if decimals >= 4:
                raise UsageError(f"{record.where}: {message} If it is exact, write it out or with \\times 10^{{n}}.")
            warn_once(record.where, "rounded", message)


def _plain(number: Decimal) -> str:
    """With no exponent, no sign on zero, and no zeros at the end of its decimals."""
    if not number:
        return "0"
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
