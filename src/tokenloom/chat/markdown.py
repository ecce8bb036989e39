"""How a reply is read as Markdown, in the terminal and on the page. No text is hidden, and none is taken as HTML."""

import re
from collections.abc import MutableMapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, SupportsIndex

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

DEEPEST = 16  # the parser discards what is nested 20 deep
_DEEPEST_INLINE = 8  # it has no limit for emphasis, and a tree is built in one pass for each level
MOST_TOKENS = 100_000  # a table's cell is four
MOST_READS = 1_000_000


class _TooMuchWork(Exception):
    pass


class _Budget:
    """What one parse may still do. A short text can ask for much: rows are padded, and links and quotes look ahead."""

    def __init__(self, length: int) -> None:
        self.tokens = min(MOST_TOKENS, 4000 + 4 * length)
        self.reads = min(MOST_READS, 40_000 + 100 * length)


class _MeteredText(str):
    """The text of a parser's state, which charges for each look at it, and for the tokens made since the last."""

    budget: _Budget
    tokens: list[Token]
    charged = 0

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        part, budget = str.__getitem__(self, key), self.budget
        budget.reads -= 1 + len(part) // 8
        budget.tokens -= len(self.tokens) - self.charged
        self.charged = len(self.tokens)
        if budget.reads < 0 or budget.tokens < 0:
            raise _TooMuchWork
        return part


def _meter(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that comes first and matches nothing."""
    if not isinstance(state.src, _MeteredText):
        state.src = text = _MeteredText(state.src)
        text.budget, text.tokens = state.env["budget"], state.tokens
    return False


def _as_written(text: str) -> list[Token]:
    return [Token("text", "", 0, content=text)]


class _BoundedParser(MarkdownIt):
    def parse(self, src: str, env: MutableMapping[str, Any] | None = None) -> list[Token]:
        """A text that takes too much work to parse becomes one paragraph, as it was written."""
        try:
            tokens = super().parse(src, {**(env or {}), "budget": _Budget(len(src))})
        except _TooMuchWork:
            lines = [0, src.count("\n") + 1]
            inline = Token("inline", "", 0, map=lines, level=1, children=_as_written(src))
            return [Token("paragraph_open", "p", 1, map=lines), inline, Token("paragraph_close", "p", -1)]
        for token in tokens:
            if not token.children:
                continue
            if max(accumulate(child.nesting for child in token.children)) > _DEEPEST_INLINE:
                token.children = _as_written(token.content)
            for before, child in pairwise(token.children):  # a tree searches all of a node's siblings for this
                if child.nesting == 1 and before.type == "text":
                    child.meta["follows"] = before.content[-1:]
        return tokens


PARSER = _BoundedParser("commonmark", {"html": False}).enable(["table", "strikethrough"])
# Entities and autolinks can spell control characters, and escapes would eat the backslashes of paths and LaTeX.
PARSER.disable(["entity", "autolink", "escape", "image", "reference"])
PARSER.block.ruler.before("table", "meter", _meter)
PARSER.inline.ruler.before("text", "meter", _meter)


def is_literal(emphasis: SyntaxTreeNode, content: str) -> bool:
    """Whether what Markdown takes for emphasis is plain text, as in 2*3*4, x**2 + y**2 and __init__."""
    if emphasis.markup == "__":
        return content.isidentifier()
    return bool(re.fullmatch(r"[A-Za-z0-9)\]]", emphasis.meta.get("follows", "")))


def loses_cells(table: SyntaxTreeNode, lines: Sequence[str]) -> bool:
    """Whether a row of a table in these source `lines` is longer than its header. The parser discards the surplus."""
    rows = lines[slice(*table.map or (0, 0))]
    most_cells = max(len(re.split(r"(?<!\\)\|", row.strip("> |"))) for row in rows)
    return most_cells > len(table.children[0].children[0].children)
