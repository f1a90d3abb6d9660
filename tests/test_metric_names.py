"""The table of metric names, the manual and the code agree."""

import ast
import re

from olmo_rl import metric_names
from tests.conftest import ROOT

NAMES = [name for constant, name in vars(metric_names).items() if constant.isupper() and not name.endswith("/")]


def documented():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/metrics.md").read_text(), re.M)
    return {name for cell in first_cells for name in re.findall(r"`(.*?)`", cell)}


def covers(name, documented_name):
    """The manual spells each FIGURE out, and writes any other placeholder without its braces."""
    pattern = re.escape(re.sub(r"\{(?!FIGURE)(\w+)\}", r"\1", name)).replace(r"\{FIGURE\}", r"\w+")
    return re.fullmatch(pattern, documented_name) is not None


def test_the_table_and_the_manual_list_the_same_metrics():
    manual = documented()
    assert len(set(NAMES)) == len(NAMES)
    assert not [name for name in NAMES if not any(covers(name, entry) for entry in manual)], "add to docs/metrics.md"
    assert not [entry for entry in manual if not any(covers(name, entry) for name in NAMES)], "add to metric_names.py"


def test_no_source_file_spells_a_name_out():
    sections = {name.split("/")[0] for name in NAMES if "/" in name} - {"eval", "train"}  # These are folders too.
    spelled = []
    for path in (ROOT / "olmo_rl").rglob("*.py"):
        if path.name == "metric_names.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                match = re.fullmatch(r"(\w+)/\w*", node.value)
                if match and match[1] in sections:
                    spelled.append(f"{path.relative_to(ROOT)}:{node.lineno} {node.value}")
    assert not spelled, "take these from metric_names.py"


def test_the_report_charts_only_known_metrics():
    charted = re.findall(r'"(\w+/\w+)"', (ROOT / "olmo_rl/report/page/charts.js").read_text())
    assert len(charted) > 10
    assert not set(charted) - documented()
