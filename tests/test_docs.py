"""The manual stays true to the product."""

import re
import subprocess

import click
import pytest

from mitmcodex.cli.main import main
from mitmcodex.launch.tools import launcher
from tests.support import ROOT, SCRIPT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def commands(group):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


def test_every_command_and_flag_is_in_the_manual():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text(encoding="utf-8") for page in PAGES)))
    for command in commands(main):
        assert command.name in words
        flags = [parameter.opts for parameter in command.params if isinstance(parameter, click.Option)]
        assert [spellings for spellings in flags if words.isdisjoint(spellings)] == [], command.name


def test_the_options_page_lists_every_option_and_no_other(tmp_path):
    command = [*launcher("mitmdump"), "-s", SCRIPT, "--set", f"confdir={tmp_path}", "--options"]
    declared = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    documented = re.findall(
        r"^\| `(codex_\w+)`", (ROOT / "docs" / "options.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert sorted(documented) == sorted(re.findall(r"^(codex_\w+):", declared, re.MULTILINE))
