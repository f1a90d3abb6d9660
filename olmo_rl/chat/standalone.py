"""A run's way of prompting as one template, for tools that know nothing of its settings."""

from olmo_rl.chat.renderer import PromptRenderer


def standalone_template(renderer: PromptRenderer, system_prompt: str | None) -> str:
    """Jinja with which a plain `apply_chat_template` gives the renderer's ids. A caller's own values still win.

    With no settings to fold in, it is the renderer's template letter for letter.
    """
    # Each line ends with a block tag, after which transformers drops the line feed. Jinja reads Python's literals.
    lines = []
    for name, value in renderer.variables.items():
        lines.append(f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n")
    if system_prompt:
        message = {"role": "system", "content": system_prompt}
        lines.append(f"{{% set messages = messages if messages[0].role == 'system' else [{message!r}] + messages %}}\n")
    if _adds_bos(renderer):
        lines.append("{% if bos_token %}{{ bos_token }}{% endif %}\n")
    return "".join(lines) + renderer.template


def _adds_bos(renderer: PromptRenderer) -> bool:
    """Whether the renderer's ids start with a BOS that its template does not write."""
    text = renderer.text([{"role": "user", "content": "Hello"}], "a made-up prompt")
    return len(renderer.tokens(text)) > len(renderer.tokenizer.encode(text, add_special_tokens=False))
