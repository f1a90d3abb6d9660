"""The files of a model folder that say how to prompt it, and where its replies end."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.standalone import standalone_template
from olmo_rl.nn.folder import TOKENIZER_FILES, has_tokenizer, read_fields, write_fields
from olmo_rl.nn.tokenizer import read_stop_tokens, read_tokenizer
from olmo_rl.store.prompting import write_prompting


class ChatFiles(NamedTuple):
    """How an export is to be prompted. What is None stays as in the starting folder."""

    template: str | None = None
    stop_tokens: Sequence[int] | None = None
    prompting: Mapping[str, Any] | None = None
    """The run's own settings, for `olmo-rl eval`."""


def chat_files(folder: Path, prompting: Mapping[str, Any] | None, template: str | None = None) -> ChatFiles:
    """For the model in `folder` after training with a dataset's `prompting`, or with just this `template`."""
    if prompting is None and template is None:
        return ChatFiles()
    tokenizer = read_tokenizer(folder)
    model_stops = read_stop_tokens(folder, tokenizer)
    if prompting is None or template is not None:
        return ChatFiles(template, PromptRenderer(tokenizer, template).stop_tokens(model_stops))
    renderer = PromptRenderer(
        tokenizer,
        prompting.get("chat_template"),
        variables=prompting.get("template_variables"),
        date=prompting.get("date"),
        add_bos=prompting.get("add_bos"),
    )
    return ChatFiles(
        standalone_template(renderer, prompting.get("system_prompt")),
        renderer.stop_tokens(model_stops),
        # The template and its variables are now the tokenizer's, where a user may go on to edit them.
        {key: prompting.get(key) for key in ("system_prompt", "add_bos", "date")},
    )


def save_chat_files(folder: Path, out: Path, chat: ChatFiles) -> None:
    """Writes a model folder's tokenizer, its template and the generation config."""
    for name in (*TOKENIZER_FILES, "generation_config.json"):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, out / name)
    if not has_tokenizer(folder):
        return

    tokenizer = read_tokenizer(folder)
    settings = read_fields(out / "tokenizer_config.json") if (out / "tokenizer_config.json").is_file() else {}
    if type(tokenizer).__name__ == "TokenizersBackend":
        # Under this name both versions of transformers follow tokenizer.json, as training did.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings = tokenizer.special_tokens_map | settings
    if isinstance(settings.get("extra_special_tokens"), list):  # Version 4 takes only a dict under this key.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if chat.template is not None:
        (out / "chat_template.jinja").write_bytes(chat.template.encode())
        if "chat_template" in settings:
            settings["chat_template"] = chat.template
    write_fields(out / "tokenizer_config.json", settings)

    if chat.stop_tokens is not None:
        generation = out / "generation_config.json"
        fields = read_fields(generation) if generation.is_file() else {}
        fields.pop("_from_model_config", None)  # With it, version 4 may take config.json's EOS in place of these.
        write_fields(generation, fields | {"eos_token_id": list(chat.stop_tokens)})
    if chat.prompting is not None:
        write_prompting(out, chat.prompting)
