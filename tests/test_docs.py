"""The docs are true: snippets run, commands parse, links resolve, and the reference is complete."""

import importlib
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

import lanista
from lanista.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TUTORIAL, REFERENCE = ROOT / "docs/tutorial.md", ROOT / "docs/reference.md"
COMMANDS = typer.main.get_command(app).commands


def snippets(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.S)


def command_lines(page):
    """The words after `lanista` in each line of a code block that starts with it."""
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)^ *lanista (.*)", PAGES[page])]


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


SNIPPETS = {f"{page.name} {n}": code for page in PAGES if page != TUTORIAL for n, code in enumerate(snippets(page))}


def run_snippet(name, code):
    scope = {"__name__": "__main__"}
    exec(compile(code, name, "exec"), scope)
    if "study" in scope:
        assert {trial.state for trial in scope["study"].trials} - {"stopped"} == {"complete"}
    return scope


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name):
    run_snippet(name, SNIPPETS[name])


def test_tutorial_and_the_commands_on_its_study(monkeypatch):
    script = "\n".join(snippets(TUTORIAL))
    Path("search.py").write_text(script)
    monkeypatch.syspath_prepend(Path.cwd())
    scope = run_snippet("search.py", script)
    assert len(scope["study"].trials) == 40
    assert max(trial.metrics["parameters"] for trial in scope["small"].trials) <= 6000
    assert lanista.evaluate(scope["final"], scope["longer"], scope["test"], choices=scope["choices"])["accuracy"] > 0.8

    lines = [words for page in PAGES for words in command_lines(page) if {"runs/digits", "--list"} & set(words)]
    assert len(lines) >= 3
    for words in lines:
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, (words, result.output)
        assert "-o" not in words or Path(words[words.index("-o") + 1]).stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    for name, *words in command_lines(page):
        COMMANDS[name].make_context(name, words)
    # In a sentence, arguments may be left out or stand for others.
    for name, rest in re.findall(r"`lanista (\w+)([^`]*)`", prose(PAGES[page])):
        options = {option for given in COMMANDS[name].params for option in given.opts + given.secondary_opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)) <= options | {"--help"}, name


def anchors(file):
    headings = re.findall(r"(?m)^#+ (.*)", prose(file.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(PAGES[page]))):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


def listed(heading):
    """The first cell of each row in a section of the reference."""
    section = PAGES[REFERENCE].split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return set(re.findall(r"(?m)^\| `(?:lanista )?(\w+)", section))


def test_reference_lists_exactly_what_is_public():
    modules = {name for name in lanista.__all__ if isinstance(getattr(lanista, name), type(lanista))}
    assert listed("`lanista`") == set(lanista.__all__) - modules
    for name in modules:
        assert listed(f"`lanista.{name}`") == set(importlib.import_module(f"lanista.{name}").__all__), name
    assert listed("Commands") == set(COMMANDS)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert listed("Extras") == set(extras) - {"benchmarks", "dev"}
