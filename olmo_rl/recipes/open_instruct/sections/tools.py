"""Tools, and the format in which they are called."""

import json
import shlex
from typing import Any, NamedTuple

from olmo_rl.recipes.open_instruct.draft import Draft

_FORMATS = {"legacy": "inline", "vllm_hermes": "json", "vllm_olmo3": "olmo3"}
_PYTHON_NAMES = ("python", "code")
_PYTHON_SECONDS, _MCP_SECONDS = 3.0, 60.0

_AS_A_TOOL = "Write it as a typed Python function under data_loader.tools, or serve it by MCP"
_AS_AN_ENV = "Write it as an Env class, and name that in data_loader.env"
_NOT_BUILT_IN = {
    **dict.fromkeys(
        ("serper_search", "jina_browse", "s2_search", "crawl4ai_browse", "dr_agent_mcp", "search"),
        f"needs a paid or outside service. {_AS_A_TOOL}",
    ),
    **dict.fromkeys(("generic_sandbox", "swerl_sandbox"), f"needs Docker. Use the tool python. Or: {_AS_A_TOOL}"),
    **dict.fromkeys(("counter", "guess_number", "wordle"), f"is a game of open-instruct's. {_AS_AN_ENV}"),
}


class _Tool(NamedTuple):
    name: str
    call_name: str
    settings: dict[str, Any]


def translate_tools(draft: Draft) -> None:
    flags = draft.flags
    if not flags["tools"]:
        for flag in ("tool_parser_type", "max_steps", "per_turn_max_tokens", "reward_aggregator"):
            if flag in flags.given:
                draft.refuse(flag, f"without --tools, the rows choose an environment of open-instruct's. {_AS_AN_ENV}")
        return

    functions, servers, seconds = {}, [], []
    for name, call_name, settings in _listed_tools(draft):
        if name in _PYTHON_NAMES:
            functions[call_name] = "python"
            seconds.append(settings.pop("timeout", _PYTHON_SECONDS))
            draft.change("tools", "python runs in olmo-rl's own sandbox, with no network, and not in a service")
            settings.pop("api_endpoint", None)
        elif name == "generic_mcp":
            servers.append(_mcp_server(draft, settings))
            seconds.append(settings.pop("timeout", _MCP_SECONDS))
        else:
            draft.refuse("tools", f"{name} {_NOT_BUILT_IN.get(name, f'is not known. {_AS_A_TOOL}')}")
            continue
        if settings:
            draft.change("tool_configs", f"these settings of {name} have no equivalent: {', '.join(settings)}")
    draft.set("data_loader.tools", functions or None, "tools", "tool_call_names")
    draft.set("data_loader.mcp_servers", servers or None, "tools", "tool_configs")
    if all(type(each) in (int, float) for each in seconds):
        draft.set("data_loader.call_seconds", max(seconds, default=None), "tool_configs")
    else:
        draft.refuse("tool_configs", "a timeout must be a number of seconds")
    _translate_turns(draft)


def _listed_tools(draft: Draft) -> list[_Tool]:
    """Three parallel lists, of which the last two may be left out."""
    flags, names = draft.flags, draft.flags["tools"]
    call_names = flags["tool_call_names"] or names
    try:
        settings = [json.loads(text) for text in flags["tool_configs"] or ["{}"] * len(names)]
    except ValueError:
        settings = []
    if len(call_names) != len(names):
        draft.refuse("tool_call_names", f"takes a name for each of the {len(names)} tool(s)")
        call_names = names
    if len(settings) != len(names) or not all(isinstance(each, dict) for each in settings):
        draft.refuse("tool_configs", f"takes a JSON object for each of the {len(names)} tool(s)")
        settings = [{} for _ in names]
    return list(map(_Tool, names, call_names, settings))


def _mcp_server(draft: Draft, settings: dict[str, Any]) -> str:
    """Its address or its command. The settings that this uses up are removed."""
    transport = settings.pop("transport", "http")
    if transport == "http" and isinstance(settings.get("server_url"), str):
        return settings.pop("server_url")
    if transport == "stdio" and settings.get("command") and isinstance(settings.get("args", []), list):
        return shlex.join(map(str, [settings.pop("command"), *settings.pop("args", [])]))
    draft.refuse("tool_configs", 'generic_mcp needs a "server_url" for the transport http, or a "command" for stdio')
    return ""


def _translate_turns(draft: Draft) -> None:
    flags = draft.flags
    parser = flags["tool_parser_type"]
    if parser not in _FORMATS:
        draft.refuse("tool_parser_type", f"olmo-rl reads the formats {', '.join(_FORMATS)}, and not {parser}")
    draft.set("data_loader.tool_format", _FORMATS.get(parser), "tool_parser_type")
    # The legacy parser's tools are described by the prompt itself.
    is_described = flags["pass_tools_to_chat_template"] and parser != "legacy"
    draft.set("data_loader.describe_tools", is_described, "pass_tools_to_chat_template")
    draft.set("data_loader.max_tool_calls", flags["max_steps"], "max_steps")
    draft.set("data_loader.max_turns", flags["max_steps"] + 1, "max_steps")
    draft.set("data_loader.max_turn_tokens", flags["per_turn_max_tokens"], "per_turn_max_tokens")
    draft.change("max_steps", "the model gets a turn to answer after its last call")
    draft.change("tools", "a malformed call gets a reply and the episode goes on. A tool's output is never graded")
    if not flags["mask_tool_use"]:
        draft.change("mask_tool_use", "a tool's output never gets a loss here")
    if flags["only_reward_good_outputs"]:
        draft.change("only_reward_good_outputs", "an episode is graded whether or not its calls succeeded")
