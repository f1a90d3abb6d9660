import pytest

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.templates import TEMPLATES
from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_tokenizer

QUESTION = [{"role": "user", "content": "Q"}]


@pytest.fixture
def base():
    """A base model's tokenizer: its only EOS is not ChatML's, and its tags are special tokens."""
    tokenizer = load_tokenizer("tiny")
    tags = ["<think>", "</think>", "<answer>", "</answer>", "<|eot_id|>"]
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>", "bos_token": "<s>", "extra_special_tokens": tags})
    return tokenizer


@pytest.mark.parametrize(
    ("template", "marker"),
    [
        (TEMPLATES["chatml_boxed"], "<|im_end|>"),
        (TEMPLATES["role_tags"], "<|endoftext|>"),
        (TEMPLATES["answer_line"], None),
        (TEMPLATES["think_answer"], None),
        ("{% for m in messages %}<answer>{{ m.content }}</answer> <|eot_id|>{% endfor %}", "<|eot_id|>"),
        ("{{ messages[0].content }} Be brief.<|eot_id|>", "<|eot_id|>"),
        ("{% if messages[1] %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}<|im_end|>", "<|im_end|>"),
    ],
)
def test_the_end_of_turn_is_a_stop_token(base, template, marker):
    renderer = PromptRenderer(base, template)
    stops = renderer.stop_tokens([base.eos_token_id])
    assert base.convert_ids_to_tokens(list(stops)) == list(dict.fromkeys(["<|endoftext|>", marker or "<|endoftext|>"]))
    assert renderer.stop_strings == ()


def test_an_end_of_turn_that_is_no_token_is_a_stop_string(base):
    renderer = PromptRenderer(base, "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    assert renderer.stop_tokens([1]) == (1,)
    assert renderer.stop_strings == ("<|end|>",)
    assert renderer.reply_text(base.encode("5<|end|>"), [1]) == "5"


def test_graded_text_loses_only_the_closing_token(base):
    renderer = PromptRenderer(base, TEMPLATES["chatml_boxed"])
    stops = renderer.stop_tokens([base.eos_token_id])
    reply = "<think>so 8 ? no</think><|pad|><answer>5</answer>"
    for ending in ("", "<|im_end|>", "<|endoftext|>"):
        assert renderer.reply_text(base.encode(reply + ending), stops) == reply
    assert renderer.reply_text([], stops) == ""


def test_variables_and_the_date_reach_the_template(base):
    template = "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}{{ '!' if enable_thinking is false }}"
    renderer = PromptRenderer(base, template, variables={"enable_thinking": False}, date="2024-02-29")
    assert renderer.text(QUESTION) == "29 Feb 2024 Q!"
    with pytest.raises(UsageError, match="'enable_thinkin', which the chat template never reads"):
        PromptRenderer(base, template, variables={"enable_thinkin": False})
    with pytest.raises(UsageError, match="2025-01-31"):
        PromptRenderer(base, template, date="31/1/2025")


@pytest.mark.parametrize(
    ("template", "add_bos", "count"),
    [
        (TEMPLATES["answer_line"], None, 1),
        (TEMPLATES["answer_line"], False, 0),
        (TEMPLATES["answer_line"], True, 1),
        ("{{ messages[0].content }}", None, 0),
        ("{{ messages[0].content }}", True, 1),
        ("{{ bos_token }}{{ messages[0].content }}", False, 1),
    ],
)
def test_add_bos(base, template, add_bos, count):
    renderer = PromptRenderer(base, template, add_bos=add_bos)
    assert renderer.tokens(renderer.text(QUESTION)).count(base.bos_token_id) == count
