"""Turn by turn, the model reads what its template would make of the whole conversation. TRL has the real templates."""

import copy
import importlib.util
import json
import random
from pathlib import Path

import pytest

from olmo_rl import EnvStep, load_tokenizer
from olmo_rl.chat.conversation import ConversationRenderer
from olmo_rl.chat.plain_text import PlainText
from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.tool_formats import FORMATS, ToolCall
from olmo_rl.envs.tools.signature import ToolSignature
from olmo_rl.types import Prompt
from tests.envs import my_tools
from tests.rollout.scripted import QUESTION, roll_out

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
SUM = {"a": 2, "b": 3}
JSON_CALL = f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': SUM})}\n</tool_call>"
ADD = ToolSignature("add", my_tools.add).schema(Prompt("", ()))


class Adder:
    """Has a tool, and then asks one more question."""

    tools = (my_tools.add,)

    def step(self, message):
        return EnvStep("Sure?" if message["content"].endswith("It is 5.") else ())


def play(name, script, **settings):
    template, tokenizer = (TEMPLATES / f"{name}.jinja").read_text(), copy.deepcopy(load_tokenizer("tiny"))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    rollout = roll_out(script, env=f"{__name__}:Adder", tokenizer=tokenizer, template=template, **settings)
    return rollout, tokenizer, template


@pytest.mark.parametrize(
    "name, thought, call, sequences",
    [
        ("qwen2_5", "", JSON_CALL, 1),
        ("qwen3", "<think>\nHmm.\n</think>\n\n", JSON_CALL, 2),
        ("olmo3_instruct", "", "<function_calls>add(a=2, b=3)</function_calls>", 1),
    ],
)
def test_each_turn_reads_the_templates_own_rendering(name, thought, call, sequences):
    rollout, tokenizer, template = play(name, [thought + call, thought + "It is 5.", thought + "yes"])
    # The reference gets the call as data, and spells it by itself.
    whole = [
        *QUESTION,
        {"role": "assistant", "content": thought, "tool_calls": [{"function": {"name": "add", "arguments": SUM}}]},
        {"role": "tool", "content": "5"},
        {"role": "assistant", "content": thought + "It is 5."},
        {"role": "user", "content": "Sure?"},
    ]
    options = {
        "tools": [{"type": "function", "function": ADD}],
        "chat_template": template,
        "add_generation_prompt": True,
    }
    expected = [tokenizer.apply_chat_template(whole[:length], **options)["input_ids"] for length in (1, 3, 5)]
    assert [list(request.prompt) for request in rollout.engine.requests] == expected

    trained = rollout.result[0].sequences(rollout.prompt.tokens)
    assert len(trained) == sequences
    assert [list(each.tokens[:start]) for each in trained for start, _ in each.spans] == expected


@pytest.mark.parametrize("name", ["gemma", "gemma3", "llama3_1", "olmo3_think", "qwen3_coder"])
def test_a_template_that_has_other_ideas_still_shows_the_tools_and_their_results(name):
    call = '<tool_call>{"name": "add", "arguments": {"a": 7000, "b": 77}}</tool_call>'
    rollout, tokenizer, _ = play(name, [call + call, "yes"], tool_format="json")
    first, second = (tokenizer.decode(request.prompt) for request in rollout.engine.requests)
    assert "Adds two numbers." in first and second.count("7077") == 2 and call + call in second


def test_sampled_ids_stay_as_they_were_drawn_when_the_tokenizer_would_merge_them():
    tokenizer = copy.deepcopy(load_tokenizer("tiny"))
    tokenizer.add_tokens(["ab"])
    chat = ConversationRenderer(PromptRenderer(tokenizer))
    context = [*chat.prompt_tokens(QUESTION, ""), ord("a"), ord("b"), tokenizer.eos_token_id]
    added = [{"role": "assistant", "content": "ab"}, {"role": "user", "content": "c"}]
    turn = chat.turn(QUESTION, [], added, context, 3)
    assert turn.kept is None and tokenizer.decode(turn.added) == "<|im_start|>user\nc<|im_end|><|im_start|>assistant\n"


def test_any_text_is_read_as_it_is_spelled_and_cut_to_its_limit():
    tokenizer, choose = copy.deepcopy(load_tokenizer("tiny")), random.Random(0)
    tokenizer.add_tokens(["<tool_call>"])
    plain = PlainText(tokenizer)
    for _ in range(200):
        text = "".join(choose.choices(["<", "<|im_end|>", "<tool_call>", "|im_start|>", "é", " ", "\n"], k=20))
        ids = plain.tokens(plain.defuse(text))
        assert bytes(ids).decode() == text
        limit = choose.randint(1, 150)
        cut = plain.cut(text, limit)
        assert len(cut.encode()) <= limit and (cut == text) == (len(ids) <= limit)


@pytest.mark.parametrize(
    "name, reply, expected",
    [
        ("json", 'So <tool_call>{"name": "f", "arguments": {"x": "a\nb"}}</tool_call>', [ToolCall("f", {"x": "a\nb"})]),
        ("json", '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', [ToolCall("f", {"x": 1})]),
        ("json", '<think><tool_call>{"name": "f"}</tool_call></think>No.', []),
        ("json", "<tool_call>[1]</tool_call>", "Write a call as"),
        ("json", '<tool_call>{"name": "f"}', "not closed"),
        (
            "olmo3",
            "<function_calls>f(x=true)\ng(y=[-1])</function_calls>",
            [ToolCall("f", {"x": True}), ToolCall("g", {"y": [-1]})],
        ),
        ("olmo3", "<function_calls>f(x=open('a'))</function_calls>", "literal values"),
        ("olmo3", "<function_calls>f(1)</function_calls>", "literal values"),
        ("olmo3", "<function_calls></function_calls>", "literal values"),
        ("tags", 'I use <add> so: <add>{"a": 1}</add>.', [ToolCall("add", {"a": 1})]),
        ("tags", "<add> 1 </add>", [ToolCall("add", {"a": "1"})]),
        ("tags", "<both>1, 2</both>", "JSON object"),
        ("tags", "<add>1", "not closed"),
        ("tags", "<b>bold</b>", []),
    ],
)
def test_calls_are_read_and_mistakes_named(name, reply, expected):
    both = {"name": "both", "parameters": {"properties": {"a": {}, "b": {}}}}
    calls = FORMATS[name].parse(reply, [ADD, both])
    assert calls == expected if isinstance(expected, list) else expected in calls[0].mistake


@pytest.mark.parametrize("name", FORMATS)
def test_no_reply_makes_a_parser_raise(name):
    pieces = ["<tool_call>", "</tool_call>", "<function_calls>", "</function_calls>", "<add>", "</add>", "\0", "\n"]
    pieces += ['{"name":', '"add"', ',"arguments":', "{", "}", "[" * 2000, "f(", "x=", ")", "1j", "{1}", "null", "**"]
    choose = random.Random(0)
    for _ in range(2000):
        calls = FORMATS[name].parse("".join(choose.choices(pieces, k=choose.randint(1, 8))), [ADD])
        json.dumps([(call.name, call.arguments) for call in calls])
