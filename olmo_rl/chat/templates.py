"""The built-in chat templates. A run's fingerprint covers its template's text, so a released one never changes."""

from collections.abc import Mapping, Sequence

LEADING_BOS = "{{ bos_token or '' }}"
"""How every built-in template starts."""


def _template(before: str, each: str, after: str) -> str:
    """`before` is Jinja text. `each`, for a message `m`, and `after` are Jinja expressions."""
    return LEADING_BOS + before + "{% for m in messages %}{{ " + each + " }}{% endfor %}{{ " + after + " }}"


_ROLE_TAGS = r"'<|' + m.role + '|>\n' + m.content + (eos_token if m.role == 'assistant' else '') + '\n'"
_THINK_THEN_ANSWER = (
    "In this dialogue the assistant first reasons between <think> and </think>, "
    "and then gives only the final answer between <answer> and </answer>.\n\n"
)

TEMPLATES = {
    "role_tags": _template("", _ROLE_TAGS, r"'<|assistant|>\n'"),
    "role_tags_think": _template("", _ROLE_TAGS, r"'<|assistant|>\n<think>'"),
    "role_tags_think_answer": _template(_THINK_THEN_ANSWER, _ROLE_TAGS, r"'<|assistant|>\n<think>'"),
    "chatml_think": _template(
        "{% if messages[0].role != 'system' %}"
        r"{{ '<|im_start|>system\nYou are an AI assistant. Help the user as well as you can.<|im_end|>\n' }}"
        "{% endif %}",
        r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'",
        r"'<|im_start|>assistant\n<think>'",
    ),
    "chatml_boxed": _template(
        "",
        r"'<|im_start|>' + m.role + '\n' + m.content"
        r" + ('\n\nWork through this step by step, and give the final answer in \\boxed{}.' if loop.last else '')"
        r" + '<|im_end|>\n'",
        r"'<|im_start|>assistant\n'",
    ),
    "answer_line": _template(
        "Work through the problem below step by step.\n\n",
        r"m.content + '\n\n'",
        r"""'End with a line that has "Answer:" and then only the final answer.\n\n'""",
    ),
    "code_block": _template(
        "Work through the programming problem below step by step.\n\n",
        r"m.content + '\n\n'",
        r"'End with the whole solution in one block, which opens with ```python and closes with ```.\n\n'",
    ),
    "think_answer": _template(
        _THINK_THEN_ANSWER,
        r"m.role | capitalize + ': ' + m.content + '\n'",
        "'Assistant: <think>'",
    ),
}


def is_template_source(text: str) -> bool:
    """Whether it is Jinja itself, and not the name of a template or of a file."""
    return "{{" in text or "{%" in text


def with_system_prompt(messages: Sequence[Mapping[str, str]], text: str | None) -> tuple[Mapping[str, str], ...]:
    """None keeps the conversation's own system message, and "" removes it."""
    if text is None:
        return tuple(messages)
    others = tuple(message for message in messages if message["role"] != "system")
    if not text:
        return others
    return ({"role": "system", "content": text}, *others)
