"""How a reply is read as Markdown, in the terminal and on the page. No text is hidden, and none is taken as HTML."""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
# Entities and autolinks can spell control characters, and escapes would eat the backslashes of paths and LaTeX.
PARSER.disable(["entity", "autolink", "escape", "image", "reference"])
DEEPEST = 16  # the parser discards what is nested 20 deep


def is_literal(emphasis: SyntaxTreeNode, content: str) -> bool:
    """Whether what Markdown takes for emphasis is plain text, as in 2*3*4, x**2 + y**2 and __init__."""
    if emphasis.markup == "__":
        return content.isidentifier()
    before = emphasis.previous_sibling
    return before is not None and before.type == "text" and bool(re.fullmatch(r"[A-Za-z0-9)\]]", before.content[-1:]))


def loses_cells(table: SyntaxTreeNode, lines: Sequence[str]) -> bool:
    """Whether a row of a table in these source `lines` is longer than its header. The parser discards the surplus."""
    rows = lines[slice(*table.map or (0, 0))]
    most_cells = max(len(re.split(r"(?<!\\)\|", row.strip("> |"))) for row in rows)
    return most_cells > len(table.children[0].children[0].children)
