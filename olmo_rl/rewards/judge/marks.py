"""Reading the mark out of a judge's reply, where a mark that it only quotes must not count."""

import json
import re
from typing import Any

_NUMBER = r"[-+]?\d{1,9}(?:\.\d{1,20})?"
_VALUE = rf"(?P<mark>{_NUMBER}|true|false)(?: ?(?:/|out of) ?(?P<out_of>{_NUMBER}))?"
_BARE_MARK = re.compile(rf"(?i){_VALUE}\.?")
_LABELLED_MARK = re.compile(rf"""(?i)\bscore[*"']{{0,3}} ?[:=][\s*"']{{0,6}}{_VALUE}(?![\w/]|[.,-]\d)""")
_TRAILING_MARKUP = " \t\r\n\"'`*.,}"


def read_mark(verdict: str, completion: str, score_range: tuple[float, float]) -> float:
    """Raises ValueError if the judge gave no mark, or one outside the range."""
    if verdict.rfind("<think>") > verdict.rfind("</think>"):
        raise ValueError("its thinking does not end")
    verdict = verdict.rpartition("</think>")[2].strip()
    match = _find_mark(verdict, completion)
    if match is None:
        raise ValueError("it has no SCORE")
    lowest, highest = score_range
    word = match["mark"].lower()
    mark = {"true": highest, "false": lowest}[word] if word.isalpha() else float(word)
    if not lowest <= mark <= highest or (match["out_of"] and float(match["out_of"]) != highest):
        raise ValueError(f"its SCORE is not from {lowest:g} to {highest:g}")
    return mark


def _find_mark(verdict: str, completion: str) -> re.Match[str] | None:
    whole = _parse_json(verdict.removeprefix("```json").strip("`"))
    if isinstance(whole, dict):
        given = [str(value) for key, value in whole.items() if key.lower() == "score"]
        return _BARE_MARK.fullmatch(given[0].strip()) if len(given) == 1 else None
    if bare := _BARE_MARK.fullmatch(verdict):
        return bare

    # In prose or broken JSON, a mark that the completion also holds may be a quotation.
    marks = list(_LABELLED_MARK.finditer(verdict))
    planted = {match["mark"].lower() for match in _LABELLED_MARK.finditer(completion)}
    own = [match for match in marks if match["mark"].lower() not in planted]
    if not own:
        return None
    is_closing = not verdict[own[-1].end() :].strip(_TRAILING_MARKUP)
    return own[-1] if is_closing or len({match["mark"] for match in own}) == 1 else None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
