"""Words, sentences, paragraphs and languages, as the constraints count them. A reply may be anything, so each search
takes time in proportion to its length."""

import functools
import re
from typing import Any

from olmo_rl.rewards import clock

_WORD = re.compile(r"[^\W_]++(?:(?:['’-]|(?<=\d)[.,](?=\d))[^\W_]++)*+")
_SENTENCE_END = re.compile(r"(?<![.!?])[.!?]++[\"'”’)\]*_>]*+(?=\s|$)|[。！？।]++")
_ABBREVIATION = re.compile(r"(?<![\w.'’])(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|vs|(?:[a-zA-Z]\.)+[a-zA-Z]|[B-HJ-Z])$")
_DIVIDER = re.compile(r"\*\*\*|\* \* \*")


def words(text: str) -> list[str]:
    """Without punctuation. `don't`, `well-known` and `3.14` are one word each."""
    return _WORD.findall(text)


def folded_words(text: str) -> list[str]:
    """Words for comparing, in which case does not count."""
    return words(text.casefold().replace("’", "'"))


def occurrences(keyword: str, text: str) -> int:
    """How often it stands as a whole word or phrase, in any case: `cat` is not in `category`."""
    start = r"(?<![^\W_])" if _is_spaced_script(keyword[0]) else ""
    end = r"(?![^\W_])" if _is_spaced_script(keyword[-1]) else ""
    return len(re.findall(start + re.escape(keyword) + end, text, re.IGNORECASE))


def _is_spaced_script(character: str) -> bool:
    """Thai, Chinese and Japanese put no spaces between words, and a sign such as # needs none."""
    return character.isalnum() and not re.match("[\u0e00-\u0eff\u3040-\u9fff]", character)


def begins_with(phrase: str, text: str) -> bool:
    """Whether its first words are those of the phrase, whatever the case and the punctuation."""
    wanted = folded_words(phrase)
    return folded_words(text)[: len(wanted)] == wanted if wanted else text.strip().startswith(phrase)


def ends_with(phrase: str, text: str) -> bool:
    wanted = folded_words(phrase)
    return folded_words(text)[-len(wanted) :] == wanted if wanted else text.strip().endswith(phrase)


def is_same_text(first: str, second: str) -> bool:
    return first.strip().casefold() == second.strip().casefold()


def sentences(text: str) -> list[str]:
    """Each ends at a full stop, a question mark or an exclamation mark, unless that closes an abbreviation."""
    found, start = [], 0
    for end in _SENTENCE_END.finditer(text):
        if end[0] == "." and _ABBREVIATION.search(text, max(start, end.start() - 12), end.start()):
            continue
        found.append(text[start : end.end()].strip())
        start = end.end()
    return [sentence for sentence in (*found, text[start:].strip()) if _WORD.search(sentence)]


def parts(pieces: list[str]) -> list[str]:
    """The pieces between dividers. A divider at either end is let pass; two in a row give no parts at all."""
    if not all(piece.strip() for piece in pieces[1:-1]):
        return []
    return [piece.strip() for piece in pieces if piece.strip()]


def divided_paragraphs(text: str) -> list[str]:
    """Those between Markdown dividers, `***` or `* * *`."""
    return parts(_DIVIDER.split(text))


def paragraphs(text: str) -> list[str]:
    """Those between blank lines."""
    return [piece.strip() for piece in re.split(r"\n[ \t\r]*+\n", text) if piece.strip()]


@functools.cache
def _language_detectors() -> Any:
    """A factory of our own, so that its seed and the order of its profiles are the same on every machine."""
    with clock.untimed():
        from langdetect import DetectorFactory

        factory = DetectorFactory()
        factory.load_json_profile([profile.read_text("utf-8") for profile in _language_profiles()])
    factory.set_seed(0)
    return factory


def _language_profiles() -> list[Any]:
    from importlib.resources import files

    return sorted((files("langdetect") / "profiles").iterdir(), key=lambda profile: profile.name)


@functools.cache
def known_languages() -> frozenset[str]:
    """ISO 639-1 codes."""
    return frozenset(profile.name.partition("-")[0] for profile in _language_profiles())


def language(text: str) -> str | None:
    """Its ISO 639-1 code, or None if it has no letters to tell by."""
    detector = _language_detectors().create()
    from langdetect import LangDetectException

    detector.append(text.lower())  # the detector skips words in capitals
    try:
        return detector.detect().partition("-")[0]
    except LangDetectException:
        return None
