"""The docs name only what exists."""

import re
import shlex
from pathlib import Path

from skylift.cli import reference
from skylift.cli.flags import Parser
from skylift.options.rules import checked
from skylift.options.values import FIELDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_option_reference_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == reference.markdown(), "run `make options`"


def test_every_train_command_in_the_docs_is_valid():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"^skylift train (--.*)", text, re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        checked(Parser("train", "", FIELDS).read(shlex.split(command))[0])


def test_links_between_pages_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]+)(?:#[\w-]+)?\)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
