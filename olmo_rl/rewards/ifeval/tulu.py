"""Tulu 3's constraints: IFEval's kinds under other names, with exact counts, and with "at most" and "around"."""

from collections.abc import Callable

from olmo_rl.rewards.ifeval import constraints, text
from olmo_rl.rewards.ifeval.arguments import Character, Count, Phrase, Phrases, Position, Quantifier


def _meets(count: int, quantifier: str, target: int) -> bool:
    """ "Around" allows a tenth either way, and at least one."""
    if quantifier == "at least":
        return count >= target
    if quantifier == "at most":
        return count <= target
    return abs(count - target) <= max(1, round(target / 10))


def has_keywords(reply: str, keyword_list: Phrases) -> bool:
    return all(text.occurrences(keyword, reply) for keyword in keyword_list)


def keyword_frequency(reply: str, word: Phrase, N: Count) -> bool:
    return text.occurrences(word, reply) == N


def letter_frequency(reply: str, letter: Character, N: Count) -> bool:
    return reply.lower().count(letter.lower()) == N


def paragraph_count(reply: str, N: Position) -> bool:
    return constraints.paragraph_count(reply, N)


def word_count(reply: str, N: Count, quantifier: Quantifier) -> bool:
    return _meets(len(text.words(reply)), quantifier, N)


def sentence_count(reply: str, N: Count, quantifier: Quantifier) -> bool:
    return _meets(len(text.sentences(reply)), quantifier, N)


def capital_word_count(reply: str, N: Count, quantifier: Quantifier) -> bool:
    return _meets(constraints.count_capital_words(reply), quantifier, N)


def paragraph_starts_with(reply: str, N: Position, first_word: Phrase, i: Position) -> bool:
    return constraints.paragraph_starts_with(reply, N, i, first_word)


def placeholder_count(reply: str, N: Count) -> bool:
    return constraints.placeholder_count(reply, N)


def bullet_count(reply: str, N: Count) -> bool:
    return constraints.bullet_count(reply, N)


def highlight_count(reply: str, N: Count) -> bool:
    return constraints.highlight_count(reply, N)


def section_count(reply: str, N: Count, section_splitter: Phrase) -> bool:
    return constraints.count_sections(reply, section_splitter) == N


def gives_an_option(reply: str, options: Phrases) -> bool:
    return any(text.occurrences(option, reply) for option in options)


def repeats_prompt_first(reply: str, original_prompt: Phrase) -> bool:
    return constraints.repeats_prompt_first(reply, original_prompt)


def is_in_capitals(reply: str) -> bool:
    return reply.isupper()


def is_in_lowercase(reply: str) -> bool:
    return reply.islower()


BY_NAME: dict[str, Callable[..., bool]] = {
    "verify_keywords": has_keywords,
    "verify_keyword_frequency": keyword_frequency,
    "validate_forbidden_words": constraints.avoids_words,
    "verify_letter_frequency": letter_frequency,
    "validate_response_language": constraints.is_in_language,
    "verify_paragraph_count": paragraph_count,
    "validate_word_constraint": word_count,
    "verify_sentence_constraint": sentence_count,
    "validate_paragraphs": paragraph_starts_with,
    "verify_postscript": constraints.has_postscript,
    "validate_placeholders": placeholder_count,
    "verify_bullet_points": bullet_count,
    "validate_title": constraints.has_title,
    "validate_choice": gives_an_option,
    "validate_highlighted_sections": highlight_count,
    "validate_sections": section_count,
    "validate_json_format": constraints.is_json,
    "validate_repeat_prompt": repeats_prompt_first,
    "validate_two_responses": constraints.has_two_replies,
    "validate_uppercase": is_in_capitals,
    "validate_lowercase": is_in_lowercase,
    "validate_frequency_capital_words": capital_word_count,
    "validate_end": constraints.ends_with_phrase,
    "validate_quotation": constraints.is_quoted,
    "validate_no_commas": constraints.has_no_comma,
}
