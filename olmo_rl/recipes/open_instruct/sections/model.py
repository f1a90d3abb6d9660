"""The model, and how it is prompted."""

import os
import re

from olmo_rl.data.text import read_text
from olmo_rl.errors import UsageError
from olmo_rl.recipes.open_instruct.draft import Draft

TEMPLATES = {
    "tulu": "role_tags",
    "tulu_thinker": "role_tags_think",
    "tulu_thinker_r1_style": "role_tags_think_answer",
    "qwen_instruct_user_boxed_math": "chatml_boxed",
    "olmo_thinker": "chatml_think",
    "olmo_thinker_rlzero": "answer_line",
    "olmo_thinker_dapo": "answer_line",
    "olmo_thinker_code_rlzero": "code_block",
    "r1_simple_chat_postpend_think": "think_answer",
}
"""Ours with the same layout, which ask for the same form of answer."""

_WORDLESS = ("tulu", "tulu_thinker")
_WITHOUT_SYSTEM_MESSAGES = ("qwen_instruct_user_boxed_math",)
_RECURRENT_MODELS = r"(?i)olmo-hybrid|qwen3\.5|qwen3-next"
_FOR_THE_ORIGINAL = "For the original, save its Jinja text in a file, and give --dataset.chat_template=FILE"


def translate_model(draft: Draft) -> None:
    flags = draft.flags
    name, revision = flags["model_name_or_path"], flags["model_revision"]
    if "model_name_or_path" not in flags.given:
        draft.change("model_name_or_path", f"not given, so the config has {name}")
    if "://" in name:
        draft.change("model_name_or_path", "models are not read from buckets: copy it, and give --model FOLDER")
    is_on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(name)
    if is_on_the_hub and re.search(_RECURRENT_MODELS, name):
        draft.refuse("model_name_or_path", f"{name} has recurrent layers, which olmo-rl cannot train")
    if is_on_the_hub:
        draft.set("model.revision", revision, "model_revision")
    elif revision:
        draft.note("model_revision", "no effect: only a model on the hub has revisions")

    own_files = {"tokenizer_name_or_path": name, "config_name": name, "tokenizer_revision": revision or "main"}
    for flag, own in own_files.items():
        if flags[flag] == own:
            draft.note(flag, "no effect: it is the model's own")
        elif flags[flag]:
            draft.change(flag, f"the model's own files are used, not those of {flags[flag]}. A folder can hold both")


def translate_prompts(draft: Draft) -> None:
    flags = draft.flags
    template, system_file = flags["chat_template_name"], flags["system_prompt_override_file"]
    if template in _WITHOUT_SYSTEM_MESSAGES:
        draft.set("dataset.system_prompt", "", "chat_template_name")
        if system_file:
            draft.note("system_prompt_override_file", f"no effect: {template} drops system messages")
    elif system_file:
        try:
            draft.set("dataset.system_prompt", read_text(system_file).strip(), "system_prompt_override_file")
        except UsageError as error:
            draft.refuse("system_prompt_override_file", f"{error} Convert in the folder that the script runs in")

    if template is None:
        return
    if template in TEMPLATES:
        draft.set("dataset.chat_template", TEMPLATES[template], "chat_template_name")
        if template not in _WORDLESS:
            difference = f"'{template}' becomes '{TEMPLATES[template]}', whose wording differs"
            draft.change("chat_template_name", f"{difference}. {_FOR_THE_ORIGINAL}")
    elif os.path.isfile(template):
        draft.set("dataset.chat_template", template, "chat_template_name")
    else:
        difference = f"'{template}' becomes the tokenizer's own template, as a name that open-instruct lacks does"
        draft.change("chat_template_name", f"{difference}. {_FOR_THE_ORIGINAL}")
