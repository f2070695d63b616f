"""The manual's commands parse, its scenarios load, and its links lead somewhere."""

import re
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path

import click
import pytest

from testbed.cli import main
from testbed.scenario.loading import load_scenario

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def commands(page):
    """Each `testbed` command's arguments, and whether it stands in a block or in a sentence."""
    text = page.read_text("utf-8")
    blocks = [body for language, body in BLOCK.findall(text) if language in ("", "sh")]
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", text))
    for in_block, texts in ((True, lines), (False, spans)):
        for line in texts:
            for arguments in re.findall(r"(?:^|&& |time |bin/)testbed\s([^&]+)", line):
                name = f"{page.name}: {' '.join(arguments.split())}"
                yield pytest.param(shlex.split(arguments, comments=True), in_block, id=name)


COMMANDS = [command for page in PAGES for command in commands(page)]
SCENARIOS = [
    pytest.param(body, id=page.name)
    for page in PAGES
    for language, body in BLOCK.findall(page.read_text("utf-8"))
    if language == "toml"
]


def test_every_command_is_in_the_manual():
    assert {command.values[0][0] for command in COMMANDS} >= set(main.commands)


@pytest.mark.parametrize(("arguments", "in_block"), COMMANDS)
def test_a_command_parses(arguments, in_block):
    name, *rest = arguments
    command, rest = (main, arguments) if name.startswith("-") else (main.commands[name], rest)
    try:
        with suppress(click.exceptions.Exit):  # --help
            command.make_context(name, rest)
    except click.MissingParameter:
        assert not in_block  # a sentence may name a command without its arguments


@pytest.mark.parametrize("text", SCENARIOS)
def test_a_scenario_loads(text):
    assert load_scenario(tomllib.loads(text)).jobs


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)
