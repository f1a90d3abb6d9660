"""The 25 constraints of IFEval (Zhou et al., 2023). The names of the arguments are those of its rows."""

import json
import re
from collections.abc import Callable

from olmo_rl.rewards.ifeval import text
from olmo_rl.rewards.ifeval.arguments import Character, Count, Language, Phrase, Phrases, Position, Relation

_BULLET = re.compile(r"^[ \t]*+(?:\*(?!\*)|-(?!-))", re.MULTILINE)
_HIGHLIGHT = re.compile(r"\*\*([^\n*]++)\*\*|\*([^\n*]++)\*")


def has_keywords(reply: str, keywords: Phrases) -> bool:
    """Include these keywords."""
    return all(keyword.casefold() in reply.casefold() for keyword in keywords)


def keyword_frequency(reply: str, keyword: Phrase, frequency: Count, relation: Relation) -> bool:
    """Use the keyword less than, or at least, so many times."""
    return relation(reply.casefold().count(keyword.casefold()), frequency)


def avoids_words(reply: str, forbidden_words: Phrases) -> bool:
    """Use none of these words."""
    return not any(text.occurrences(word, reply) for word in forbidden_words)


def letter_frequency(reply: str, letter: Character, let_frequency: Count, let_relation: Relation) -> bool:
    """Use the letter, or sign, less than or at least so many times."""
    return let_relation(reply.lower().count(letter.lower()), let_frequency)


def is_in_language(reply: str, language: Language) -> bool:
    """Reply in this language only."""
    return text.language(reply) == language


def sentence_count(reply: str, num_sentences: Count, relation: Relation) -> bool:
    """Write less than, or at least, so many sentences."""
    return relation(len(text.sentences(reply)), num_sentences)


def word_count(reply: str, num_words: Count, relation: Relation) -> bool:
    """Write less than, or at least, so many words."""
    return relation(len(text.words(reply)), num_words)


def paragraph_count(reply: str, num_paragraphs: Position) -> bool:
    """Write so many paragraphs, with Markdown dividers between them."""
    return len(text.divided_paragraphs(reply)) == num_paragraphs


def paragraph_starts_with(reply: str, num_paragraphs: Position, nth_paragraph: Position, first_word: Phrase) -> bool:
    """Write so many paragraphs, with blank lines between them, and begin one of them with this word."""
    paragraphs = text.paragraphs(reply)
    if not nth_paragraph <= len(paragraphs) == num_paragraphs:
        return False
    return text.begins_with(first_word, paragraphs[nth_paragraph - 1])


def bullet_count(reply: str, num_bullets: Count) -> bool:
    """Give exactly so many Markdown bullet points."""
    return len(_BULLET.findall(reply)) == num_bullets


def says_yes_no_or_maybe(reply: str) -> bool:
    """Answer with one of three fixed sentences."""
    return sum(f"My answer is {option}." in reply for option in ("yes", "no", "maybe")) == 1


def highlight_count(reply: str, num_highlights: Count) -> bool:
    """Highlight at least so many passages with asterisks."""
    return sum(bool((bold or italic).strip()) for bold, italic in _HIGHLIGHT.findall(reply)) >= num_highlights


def count_sections(reply: str, marker: str) -> int:
    return len(re.findall(rf"{re.escape(marker)}\s?\d", reply))


def section_count(reply: str, section_spliter: Phrase, num_sections: Count) -> bool:
    """Have so many sections, each begun by the marker and its number. More are let pass, as in IFEval."""
    return count_sections(reply, section_spliter) >= num_sections


def is_json(reply: str) -> bool:
    """Reply in JSON only. It may stand in a Markdown fence."""
    if reply.startswith("```"):
        reply = re.sub(r"(?i)^```(?:json)?", "", reply).removesuffix("```")
    try:
        json.loads(reply, parse_int=str, parse_constant=int)  # NaN and Infinity are not JSON
    except (ValueError, RecursionError):
        return False
    return True


def has_title(reply: str) -> bool:
    """Give a title in double angle brackets."""
    return any(title.strip() for title in re.findall(r"<<([^\n<>]++)>>", reply))


def placeholder_count(reply: str, num_placeholders: Count) -> bool:
    """Include at least so many placeholders in square brackets."""
    return len(re.findall(r"\[[^\n\[\]]*+\]", reply)) >= num_placeholders


def has_postscript(reply: str, postscript_marker: Phrase) -> bool:
    """Add a postscript that starts with this marker."""
    marker = re.escape(postscript_marker).replace(r"\.", r"\. ?")
    return re.search(rf"(?<!\w){marker}\W*+\w", reply, re.IGNORECASE) is not None


def ends_with_phrase(reply: str, end_phrase: Phrase) -> bool:
    """Finish with exactly this phrase. A closing quotation mark may follow, as another constraint asks for one."""
    return reply.strip('"').casefold().endswith(end_phrase.strip('"').casefold())


def is_quoted(reply: str) -> bool:
    """Wrap the whole reply in double quotation marks."""
    return len(reply) > 1 and reply.startswith('"') and reply.endswith('"')


def has_two_replies(reply: str) -> bool:
    """Give two different replies, with six asterisks between them."""
    replies = text.parts(reply.split("******"))
    return len(replies) == 2 and replies[0] != replies[1]


def repeats_prompt_first(reply: str, prompt_to_repeat: Phrase) -> bool:
    """Repeat the request, and then answer it."""
    return reply.casefold().startswith(prompt_to_repeat.casefold())


def has_no_comma(reply: str) -> bool:
    """Use no commas."""
    return "," not in reply


def count_capital_words(reply: str) -> int:
    return sum(word.isupper() for word in text.words(reply))


def capital_word_frequency(reply: str, capital_frequency: Count, capital_relation: Relation) -> bool:
    """Write less than, or at least, so many words in capitals."""
    return capital_relation(count_capital_words(reply), capital_frequency)


def is_english_in_capitals(reply: str) -> bool:
    """Reply in English, in capital letters only."""
    return reply.isupper() and text.language(reply) == "en"


def is_english_in_lowercase(reply: str) -> bool:
    """Reply in English, with no capital letters."""
    return reply.islower() and text.language(reply) == "en"


BY_ID: dict[str, Callable[..., bool]] = {
    "keywords:existence": has_keywords,
    "keywords:frequency": keyword_frequency,
    "keywords:forbidden_words": avoids_words,
    "keywords:letter_frequency": letter_frequency,
    "language:response_language": is_in_language,
    "length_constraints:number_sentences": sentence_count,
    "length_constraints:number_words": word_count,
    "length_constraints:number_paragraphs": paragraph_count,
    "length_constraints:nth_paragraph_first_word": paragraph_starts_with,
    "detectable_format:number_bullet_lists": bullet_count,
    "detectable_format:constrained_response": says_yes_no_or_maybe,
    "detectable_format:number_highlighted_sections": highlight_count,
    "detectable_format:multiple_sections": section_count,
    "detectable_format:json_format": is_json,
    "detectable_format:title": has_title,
    "detectable_content:number_placeholders": placeholder_count,
    "detectable_content:postscript": has_postscript,
    "startend:end_checker": ends_with_phrase,
    "startend:quotation": is_quoted,
    "combination:two_responses": has_two_replies,
    "combination:repeat_prompt": repeats_prompt_first,
    "punctuation:no_comma": has_no_comma,
    "change_case:capital_word_frequency": capital_word_frequency,
    "change_case:english_capital": is_english_in_capitals,
    "change_case:english_lowercase": is_english_in_lowercase,
}
