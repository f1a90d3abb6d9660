"""The labels in this file are model-labelled."""

import json

import pytest

from olmo_rl.rewards.ifeval import check_ifeval, check_ifeval_old, ifeval, ifeval_old, text
from olmo_rl.rewards.ifeval.rows import CONSTRAINTS
from olmo_rl.rewards.ifeval.tulu import BY_NAME

ENGLISH = "the weather is lovely today and we are going for a walk"
FRENCH = "Nous allons nous promener dans la forêt avec les enfants."
ASK = {"prompt_to_repeat": "List three birds."}

# For each id: its arguments, a reply that meets it, and then replies that do not.
CASES = {
    "keywords:existence": ({"keywords": ["f(x", "Owl"]}, "owls like f(x)", "owls only"),
    "keywords:frequency": ({"keyword": "c++", "frequency": 2, "relation": "less than"}, "C++ c", "C++ c++"),
    "keywords:forbidden_words": ({"forbidden_words": ["art"]}, "A party.", "Art, again."),
    "keywords:letter_frequency": ({"letter": "#", "let_frequency": 2, "let_relation": "at least"}, "#a #b", "#aaa"),
    "language:response_language": ({"language": "fr"}, FRENCH, ENGLISH, "123"),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"},
        "Dr. Lee paid 3.50, i.e. too much. Why?",
        'Go! "Now." Please',
    ),
    "length_constraints:number_words": ({"num_words": 3.0, "relation": "at least"}, "We can go", "Don't go - !"),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "A\n***\nB", "A\n\nB", "A *** *** B"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'First.\n\n"Then, more."',
        "Then.\n\nThence.",
        "First.\n\nThen.\n\nLast.",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Hi**\n* a\n---\n  - b", "* a\n* b\n* c"),
    "detectable_format:constrained_response": (None, "My answer is no.", "No.", "My answer is no. My answer is yes."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a** * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2 b",
        "Part 1 a Part b",
    ),
    "detectable_format:json_format": (None, '```json\n{"a": 1}\n```', 'See {"a": 1}', "NaN"),
    "detectable_format:title": (None, "<<Rain>> falls", "<< >> falls", "<Rain>"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name], [date]", "[name]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Hi\np. s. Bye", "Hi", "Hi P.S."),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Done. Any questions?"', "Any questions? No."),
    "startend:quotation": (None, '"Hello"', '"Hello" there', '"'),
    "combination:two_responses": (None, "Yes\n******\nNo", "Yes ****** Yes", "a******b******c"),
    "combination:repeat_prompt": (ASK, "List three birds. Owl.", "OK. List three birds."),
    "punctuation:no_comma": (None, "Yes. No", "Yes, no"),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "NASA is BIG.",
        "NASA Is Big 123",
    ),
    "change_case:english_capital": (None, ENGLISH.upper(), ENGLISH, FRENCH.upper()),
    "change_case:english_lowercase": (None, ENGLISH, ENGLISH.title(), FRENCH.lower()),
    "keywords:word_once": ({"keyword": "pen"}, "Pen after pen.", "Open pens."),
    "keywords:word_count_different_numbers": (
        {"keyword": "go", "frequency": 2, "relation": "less than"},
        "Go, go, gone",
        "go",
        "go go go",
    ),
    "keywords:exclude_word_harder": ({"keyword": "is", "instruction": "What is it?"}, "This one", "Is it?"),
    "keywords:no_adjacent_consecutive": (None, "Zoo apes dance 1 2", 'Cats "dance"'),
    "keywords:palindrome": (None, 'Try "Never odd or even".', "I saw a 11 -- dog"),
    "keywords:keyword_specific_position": (
        {"keyword": "tea", "n": 2, "m": 2},
        "Hi. Well, tea is good.",
        "Hot tea. Tea is good.",
        "Hot tea.",
    ),
    "keywords:start_end": (None, "Time takes time", "Time takes time!", "Time"),
    "paragraphs:paragraphs": (None, "A\n* * *\nB", "A"),
    "paragraphs:paragraphs2": (None, "A\n\nB", "A\nB"),
    "detectable_format:sentence_hyphens": (
        None,
        "A far-off star.-It shines.",
        "It is. It was.",
        "It is.It was.",
        "A - b",
    ),
    "detectable_format:square_brackets": (None, "[Hello], [you].", "[Hello] you", "[Hello you]", "[]"),
    "detectable_format:bigram_wrapping": (None, "<<We go>> <<home>>", "<<We>> <<go home>>", "<<We go home>>", "We"),
    "punctuation:punctuation_dot": (None, "Fine!", "Fine."),
    "punctuation:punctuation_exclamation": (None, "Fine.", "Fine!"),
    "copy:repeat_phrase": (
        {"phrase": "Haste makes waste", "small_n": 2},
        "Haste brings waste. Haste breeds waste.",
        "Haste brings waste. Speed makes waste.",
        "Haste brings waste, haste breeds waste, haste is waste",
    ),
    "copy:copy": (ASK, "List three birds.", "List three birds. Owl."),
    "copy:copying_simple": (ASK, "List three birds.", "List birds."),
    "copy:copying_multiple": (ASK | {"N": 2}, "List three birds. ****** List three birds.", "List three birds."),
    "new:copy_span_idx": (ASK | {"n_start": 0, "n_end": 3}, "List", "Lis"),
    "letters:letter_counting": ({"N": 4, "relation": "less than"}, "a 1 b 2 c", "café"),
    "letters:letter_counting2": ({"letter": "O", "let_frequency": 2, "let_relation": "less than"}, "One", "One two"),
    "first_word:first_word_sent": ({"first_word": ["so"]}, "So, it is. So what?", "So it is. Some say.", "..."),
    "first_word:first_word_answer": ({"first_word": "so"}, "**So**, yes", "Soon"),
    "last_word:last_word_sent": ({"last_word": "too"}, "Me too! You too.", "Me too! You."),
    "last_word:last_word_answer": ({"last_word": "too"}, '"Me too."', "A tattoo"),
    "count:lowercase_counting": ({"N": 1}, "one two The The", "one two one"),
    "count:counting_composition": (
        {"n_sent": 1, "n_words": 2},
        "I ran.\n* * *\nYou sat.\n* * *\nWe left.",
        "I ran.\n* * *\nYou sat.\n* * *\nWe left early.",
        "I ran.\n* * *\nYou sat.",
    ),
    "count:count_unique": (None, "One, two, three.", "One, two, one."),
    "count:count_increment_word": ({"keyword1": "up", "keyword2": "on"}, "Up, on and on upon", "up up on on"),
}

TULU_CASES = {
    "verify_keywords": ({"keyword_list": ["owl"]}, "An owl.", "A bowl."),
    "verify_keyword_frequency": ({"word": "go", "N": 2}, "Go go", "go go go"),
    "validate_forbidden_words": ({"forbidden_words": ["art"]}, "party", "art"),
    "verify_letter_frequency": ({"letter": "a", "N": 2}, "Alpha", "banana"),
    "validate_response_language": ({"language": "en"}, ENGLISH, FRENCH),
    "verify_paragraph_count": ({"N": 2}, "A\n* * *\nB", "A"),
    "validate_word_constraint": ({"N": 20, "quantifier": "around"}, "a " * 22, "a " * 23),
    "verify_sentence_constraint": ({"N": 2, "quantifier": "at most"}, "One. Two.", "One. Two. Three."),
    "validate_paragraphs": ({"N": 2, "i": 1, "first_word": "Hi"}, "Hi.\n\nBye.", "High.\n\nBye."),
    "verify_postscript": ({"postscript_marker": "P.P.S"}, "Hi. P.P.S. Bye", "Hi. P.S. Bye"),
    "validate_placeholders": ({"N": 1}, "[name]", "name"),
    "verify_bullet_points": ({"N": 1}, "* a", "* a\n* b"),
    "validate_title": ({}, "<<Hi>>", "Hi"),
    "validate_choice": ({"options": ["yes", "no"]}, "I say no.", "I know", "y"),
    "validate_highlighted_sections": ({"N": 1}, "*a*", "**"),
    "validate_sections": ({"N": 2, "section_splitter": "Section"}, "Hi. Section 1 a Section 2 b", "Hi Section 1 a"),
    "validate_json_format": ({}, "[1]", "[1"),
    "validate_repeat_prompt": ({"original_prompt": "Why?"}, "Why? Because.", "Because."),
    "validate_two_responses": ({}, "a ****** b", "a ******"),
    "validate_uppercase": ({}, "HI 1", "Hi", "123"),
    "validate_lowercase": ({}, "hi 1", "Hi", "123"),
    "validate_frequency_capital_words": ({"N": 2, "quantifier": "at least"}, "GO NOW", "GO now"),
    "validate_end": ({"end_phrase": "Bye."}, "Hi. Bye.", "Bye. Hi."),
    "validate_quotation": ({}, '"Hi"', "Hi"),
    "validate_no_commas": ({}, "a b", "a, b"),
}


def row(name, arguments=None):
    return {"instruction_id": [name], "kwargs": [arguments]}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_each_constraint(name):
    arguments, good, *bad = CASES[name]
    assert [ifeval(reply, row(name, arguments)) for reply in (good, *bad)] == [1] + [0] * len(bad)


@pytest.mark.parametrize("name", BY_NAME)
def test_each_tulu_constraint(name):
    arguments, good, *bad = TULU_CASES[name]
    truth = json.dumps({"func_name": name, "N": None, "word": None} | arguments)
    assert [ifeval_old(reply, truth) for reply in (good, *bad)] == [1] + [0] * len(bad)


def test_the_score_is_the_share_met_however_the_row_is_encoded():
    names = ["punctuation:no_comma", "keywords:word_once", "keywords:word_once", "detectable_format:title"]
    arguments = [None, {"keyword": "owl", "N": None}, {"keyword": "bat"}, {}]
    record = {"instruction_id": names, "kwargs": arguments}
    benchmark = {"instruction_id_list": names, "kwargs": arguments}
    for truth in (
        record,
        repr([record]),
        json.dumps([record]),
        repr([json.dumps(record)]),
        [repr([record])],
        benchmark,
    ):
        assert ifeval("An owl and a bat", truth) == 0.75


def test_only_the_reply_after_the_thinking_counts():
    no_comma = row("punctuation:no_comma")
    assert ifeval("<think>a, b</think> <answer>Fine</answer>", no_comma) == 1
    assert ifeval('</think><answer>"Fine"</answer>\n', row("startend:quotation")) == 1
    for completion in ("", "Hmm</think> <answer> </answer>", "<think>Still thinking"):
        assert ifeval(completion, no_comma) == 0


@pytest.mark.parametrize(
    "truth, reason",
    [
        ("Paris", "neither JSON nor a Python literal"),
        ("__import__('os')", "neither JSON nor a Python literal"),
        (None, "not a record"),
        ("[]", "no constraint"),
        ({"instruction_id": [], "kwargs": []}, "no constraint"),
        ({"func_name": "validate_title"}, "ifeval_old"),
        ({"instruction_id": ["a", "b"], "kwargs": [None]}, "2 in instruction_id, but 1 in kwargs"),
        (row("punctuation:no_commas"), "Did you mean 'punctuation:no_comma'"),
        (row("keywords:word_once"), "needs the argument keyword"),
        (row("keywords:word_once", {"keyword": " "}), "must be some text"),
        (row("punctuation:no_comma", {"N": 1}), "does not take N"),
        (row("letters:letter_counting", {"N": 2.5, "relation": "at least"}), "a whole number"),
        (row("letters:letter_counting", {"N": 2, "relation": "about"}), "'less than' or 'at least'"),
        (row("language:response_language", {"language": "Klingon"}), "one of af, "),
        (row("new:copy_span_idx", ASK | {"n_start": 90, "n_end": 99}), "holds none of its prompt"),
    ],
)
def test_a_row_that_cannot_be_checked_is_refused(truth, reason):
    with pytest.raises(ValueError, match=reason):
        check_ifeval(truth)


def test_a_tulu_row_that_cannot_be_checked_is_refused():
    with pytest.raises(ValueError, match="needs the argument N"):
        check_ifeval_old('{"func_name": "verify_bullet_points", "N": null}')


def test_a_doubtful_language_is_always_called_the_same():
    assert len({text.language("ok si no da") for _ in range(20)}) == 1


@pytest.mark.parametrize("piece", ["<<", "[", "*", "\n ", ".", "a-", "P.S.", '"'])
def test_a_long_repetition_gets_a_score(piece):
    every = {"instruction_id": list(CASES), "kwargs": [case[0] for case in CASES.values()]}
    assert 0 < ifeval("x" + piece * 20_000 + "x", every) < 1


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_agreement_with_published_labels(shared):
    agreed = 0
    for each in read(shared / "data/verifiers/ifeval_mistral_7b.jsonl"):
        labelled = zip(each["instruction_id_list"], each["kwargs"], each["follow_instruction_list"], strict=True)
        agreed += sum(ifeval(each["response"], row(name, arguments)) == label for name, arguments, label in labelled)
    assert agreed == 832


def test_the_training_constraints_follow_their_wording(shared):
    for each in read(shared / "data/verifiers/if_training_constraints.jsonl"):
        assert ifeval(each["response"], row(each["instruction_id"], each["kwargs"])) == each["as_worded"], each
