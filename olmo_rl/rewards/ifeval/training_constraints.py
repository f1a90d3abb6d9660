"""The 29 further constraints that Olmo 3 trains on. Each follows the instruction that the policy is shown."""

import itertools
import re
from collections import Counter
from collections.abc import Callable

from olmo_rl.rewards.ifeval import constraints, text
from olmo_rl.rewards.ifeval.arguments import Count, Phrase, Position, Relation, Text, Unused

MIN_PALINDROME = 3
"""Letters. Otherwise any reply with "a" or "I" in it would have one."""


def has_keyword(reply: str, keyword: Phrase) -> bool:
    """Include the keyword. Despite the constraint's id, its instruction does not say once."""
    return text.occurrences(keyword, reply) > 0


def exact_keyword_count(reply: str, keyword: Phrase, frequency: Count, relation: Unused = None) -> bool:
    """Use the keyword so many times. The row's relation is never shown to the policy."""
    return text.occurrences(keyword, reply) == frequency


def avoids_keyword(reply: str, keyword: Phrase, instruction: Unused = None) -> bool:
    """Do not use the keyword."""
    return text.occurrences(keyword, reply) == 0


def keywords_once_and_twice(reply: str, keyword1: Phrase, keyword2: Phrase) -> bool:
    """Use the first keyword once, and the second twice."""
    return text.occurrences(keyword1, reply) == 1 and text.occurrences(keyword2, reply) == 2


def avoids_consecutive_initials(reply: str) -> bool:
    """Follow no word by one that starts with the next letter of the alphabet."""
    initials = [word[0] for word in text.folded_words(reply)]
    return not any(first + second in "abcdefghijklmnopqrstuvwxyz" for first, second in itertools.pairwise(initials))


def has_palindrome(reply: str) -> bool:
    """Include a palindrome: a word, or a whole sentence or quotation."""
    phrases = [*text.sentences(reply), *re.findall(r'["“]([^"“”]++)["”]', reply)]
    for candidate in (*text.words(reply), *phrases):
        letters = "".join(filter(str.isalpha, candidate.casefold()))
        if len(letters) >= MIN_PALINDROME and letters == letters[::-1]:
            return True
    return False


def keyword_at_position(reply: str, keyword: Phrase, n: Position, m: Position) -> bool:
    """Make the keyword the m-th word of the n-th sentence."""
    sentences = text.sentences(reply)
    return len(sentences) >= n and text.begins_with(keyword, " ".join(text.words(sentences[n - 1])[m - 1 :]))


def starts_and_ends_alike(reply: str) -> bool:
    """Start and end with the same word, with nothing after it, not even punctuation."""
    words = text.folded_words(reply)
    return len(words) > 1 and words[0] == words[-1] and reply[-1].isalnum()


def two_divided_paragraphs(reply: str) -> bool:
    """Write two paragraphs, with a Markdown divider between them."""
    return len(text.divided_paragraphs(reply)) == 2


def two_paragraphs(reply: str) -> bool:
    """Write two paragraphs, with a blank line between them."""
    return len(text.paragraphs(reply)) == 2


def hyphens_join_sentences(reply: str) -> bool:
    """Join all sentences with hyphens, and no spaces."""
    has_spaced_hyphen = re.search(r"\s-|-\s", reply)
    has_bare_join = re.search(r"[a-z]{2}[.!?][A-Z]", reply)
    return len(text.sentences(reply)) == 1 and not has_spaced_hyphen and not has_bare_join


def every_word_in_brackets(reply: str) -> bool:
    """Put every word in square brackets."""
    return _wraps_all_words(reply, r"\[([^\[\]]*+)\]", words_in_each=1)


def every_bigram_in_brackets(reply: str) -> bool:
    """Put each pair of words in double angle brackets."""
    return _wraps_all_words(reply, r"<<([^<>]*+)>>", words_in_each=2)


def _wraps_all_words(reply: str, wrapped: str, words_in_each: int) -> bool:
    """Punctuation may stand outside the brackets, and an odd word at the end may stand alone in them."""
    sizes = [sum(bool(text.words(piece)) for piece in inside.split()) for inside in re.findall(wrapped, reply)]
    sizes = [size for size in sizes if size]
    if not sizes or text.words(re.sub(wrapped, " ", reply)):
        return False
    last_fits = sizes[-1] == words_in_each or (len(sizes) > 1 and sizes[-1] < words_in_each)
    return last_fits and all(size == words_in_each for size in sizes[:-1])


def has_no_dot(reply: str) -> bool:
    """Use no dots."""
    return "." not in reply


def has_no_exclamation_mark(reply: str) -> bool:
    """Use no exclamation marks."""
    return "!" not in reply


def varies_phrase(reply: str, phrase: Phrase, small_n: Position) -> bool:
    """Repeat the phrase exactly so many times, each time with one word in its middle replaced."""
    wanted, words = text.folded_words(phrase), text.folded_words(reply)
    middle = range(1, len(wanted) - 1) if len(wanted) > 2 else range(len(wanted))
    variations = start = 0
    while wanted and start + len(wanted) <= len(words):
        changed = [index for index, word in enumerate(wanted) if words[start + index] != word]
        if not changed:
            return False
        is_variation = len(changed) == 1 and changed[0] in middle
        variations += is_variation
        start += len(wanted) if is_variation else 1
    return variations == small_n


def copies_prompt(reply: str, prompt_to_repeat: Text) -> bool:
    """Repeat the request, and do not answer it."""
    return text.is_same_text(reply, prompt_to_repeat)


def copies_prompt_several_times(reply: str, prompt_to_repeat: Text, N: Position) -> bool:
    """Repeat the request so many times, with six asterisks between the copies."""
    copies = reply.split("******")
    return len(copies) == N and all(text.is_same_text(copy, prompt_to_repeat) for copy in copies)


def copies_span(reply: str, prompt_to_repeat: Text, n_start: Count, n_end: Count) -> bool:
    """Copy the request's characters from one index to another, both included."""
    return text.is_same_text(reply, prompt_to_repeat[n_start : n_end + 1])


def letter_count(reply: str, N: Count, relation: Relation) -> bool:
    """Write less than, or at least, so many letters."""
    return relation(sum(map(str.isalpha, reply)), N)


def sentences_start_with(reply: str, first_word: Phrase) -> bool:
    """Begin every sentence with this word."""
    sentences = text.sentences(reply)
    return bool(sentences) and all(text.begins_with(first_word, sentence) for sentence in sentences)


def reply_starts_with(reply: str, first_word: Phrase) -> bool:
    """Begin with this word."""
    return text.begins_with(first_word, reply)


def sentences_end_with(reply: str, last_word: Phrase) -> bool:
    """End every sentence with this word."""
    sentences = text.sentences(reply)
    return bool(sentences) and all(text.ends_with(last_word, sentence) for sentence in sentences)


def reply_ends_with(reply: str, last_word: Phrase) -> bool:
    """End with this word."""
    return text.ends_with(last_word, reply)


def lowercase_words_are_rare(reply: str, N: Count) -> bool:
    """Use each lowercase word at most so many times."""
    counts = Counter(word for word in text.words(reply) if word.islower())
    return all(count <= N for count in counts.values())


def has_composition(reply: str, n_sent: Position, n_words: Position) -> bool:
    """Write three paragraphs between dividers, each of so many sentences, each of so many words."""
    paragraphs = [text.sentences(paragraph) for paragraph in text.divided_paragraphs(reply)]
    if [len(sentences) for sentences in paragraphs] != [n_sent] * 3:
        return False
    return all(len(text.words(sentence)) == n_words for sentences in paragraphs for sentence in sentences)


def repeats_no_word(reply: str) -> bool:
    """Use no word twice."""
    words = text.folded_words(reply)
    return len(set(words)) == len(words)


BY_ID: dict[str, Callable[..., bool]] = {
    "keywords:word_once": has_keyword,
    "keywords:word_count_different_numbers": exact_keyword_count,
    "keywords:exclude_word_harder": avoids_keyword,
    "keywords:no_adjacent_consecutive": avoids_consecutive_initials,
    "keywords:palindrome": has_palindrome,
    "keywords:keyword_specific_position": keyword_at_position,
    "keywords:start_end": starts_and_ends_alike,
    "paragraphs:paragraphs": two_divided_paragraphs,
    "paragraphs:paragraphs2": two_paragraphs,
    "detectable_format:sentence_hyphens": hyphens_join_sentences,
    "detectable_format:square_brackets": every_word_in_brackets,
    "detectable_format:bigram_wrapping": every_bigram_in_brackets,
    "punctuation:punctuation_dot": has_no_dot,
    "punctuation:punctuation_exclamation": has_no_exclamation_mark,
    "copy:repeat_phrase": varies_phrase,
    "copy:copy": copies_prompt,
    "copy:copying_simple": copies_prompt,
    "copy:copying_multiple": copies_prompt_several_times,
    "new:copy_span_idx": copies_span,
    "letters:letter_counting": letter_count,
    "letters:letter_counting2": constraints.letter_frequency,
    "first_word:first_word_sent": sentences_start_with,
    "first_word:first_word_answer": reply_starts_with,
    "last_word:last_word_sent": sentences_end_with,
    "last_word:last_word_answer": reply_ends_with,
    "count:lowercase_counting": lowercase_words_are_rare,
    "count:counting_composition": has_composition,
    "count:count_unique": repeats_no_word,
    "count:count_increment_word": keywords_once_and_twice,
}
