"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    comment: str  # the HTML comment on the line above it
    language: str
    code: str


def text(page):
    return PAGES[page].read_text()


def without_blocks(markdown):
    return _BLOCK.sub("", markdown)


def prose(page):
    return without_blocks(text(page))


def blocks(page):
    return [Block(comment, language, code) for comment, _, language, code in _BLOCK.findall(text(page))]


def run_by(test_file, page):
    """The code of the blocks that a page leaves to a test file."""
    return [each.code for each in blocks(page) if each.comment == f"run by {Path(test_file).relative_to(ROOT)}"]


def unnamed(names, page_text):
    """Those of `names` that stand in no `code` there."""
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page_text))))
    return sorted(set(names) - named)
