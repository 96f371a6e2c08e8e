import inspect
import re
import runpy
import shlex

import pytest

import ggsteer
from common import ROOT
from ggsteer.cli import parser
from ggsteer.contrast import stimuli

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line.partition(" | ")[0], comments=True)[1:] for line in lines if line.startswith("ggsteer ")
    ]
    assert len(commands) > 10
    for command in commands:
        assert parser(command).parse_args(command).run.__module__.startswith("ggsteer.cli.")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text("utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_command_reference_is_up_to_date():
    writer = runpy.run_path(ROOT / "docs" / "write_commands.py")
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "Run `make docs`."


def test_every_public_name_has_a_docstring():
    public = {name: getattr(ggsteer, name) for name in ggsteer.__all__}
    public |= {name: each for name, each in vars(stimuli).items() if name.startswith("from_")}
    for name, kind in list(public.items()):
        if inspect.isclass(kind) and not issubclass(kind, Exception):
            members = inspect.getmembers(kind, lambda each: inspect.isroutine(each) or isinstance(each, property))
            public |= {f"{name}.{member}": each for member, each in members if not member.startswith("_")}
    assert len(public) > 100
    # A dataclass without one gets its signature for a docstring.
    assert [name for name, each in public.items() if (inspect.getdoc(each) or f"{name}(").startswith(f"{name}(")] == []
