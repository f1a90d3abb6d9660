"""The manual's examples run, and its links and generated page are current."""

import contextlib
import os
import re
import runpy
import shlex

import pytest
import yaml

from olmo_rl import load_recipe
from olmo_rl.cli.main import build_parser
from olmo_rl.cli.recipe_arguments import resolve_config
from olmo_rl.run.codec import decode
from tests.conftest import ROOT
from tests.ranks import CONTEXT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{index}")
        for page in PAGES
        for index, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    ]


def execute(code, folder, variables):
    os.environ.update(variables)
    os.chdir(folder)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(tmp_path, code):
    with contextlib.ExitStack() as stack:
        variables = {}
        if "import tinker" in code:
            from tests.serve.server import KEY, Server

            server = stack.enter_context(Server(tmp_path / "server"))
            variables = {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": KEY}
        process = CONTEXT.Process(target=execute, args=(code, tmp_path, variables))
        process.start()
        process.join(120)
        process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("code", blocks("yaml"))
def test_a_yaml_example_is_part_of_a_config(code):
    tiny = load_recipe("tiny")
    assert decode(yaml.safe_load(code), type(tiny), base=tiny) != tiny


@pytest.mark.parametrize("code", blocks("bash"))
def test_commands_have_real_flags_and_keys(code):
    for line in re.findall(r"(?:olmo-rl|-m olmo_rl) ([^|>\n]*)", code.replace("\\\n", " ")):
        argv = shlex.split(line, comments=True)
        if argv[0] != "convert":
            args, args.overrides = build_parser().parse_known_args(argv)
            assert not args.overrides or args.command.TAKES_OVERRIDES
            if "recipe" in args and "." not in args.recipe:
                resolve_config(args, validate=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[2:])


def test_the_config_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "scripts" / "config_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "config.md").read_text(), "run `make docs`"
