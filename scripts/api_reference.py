"""A hook for mkdocs, which lists every public name on the page of the Python API for mkdocstrings to describe."""

import ast
from pathlib import Path
from typing import Any

STUB = Path(__file__).parents[1] / "olmo_rl" / "__init__.pyi"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "api.md":
        return markdown
    modules = {}
    for statement in ast.parse(STUB.read_text()).body:
        if isinstance(statement, ast.ImportFrom):
            modules[statement.names[0].name] = statement.module
    sections = [f"## {name}\n\n::: olmo_rl.{module}.{name}" for name, module in sorted(modules.items())]
    return "\n\n".join([markdown, *sections])
