"""Markdown as lines for a terminal.

rich.markdown hides HTML (`List<int>`, `<think>`), renumbers lists, joins lines, and lays a list out again when it
reaches ten items. Here a line's place depends only on the text up to it, tables and unclosed emphasis apart.
"""

import re

from markdown_it.tree import SyntaxTreeNode
from rich import box
from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from tokenloom.chat.markdown import DEEPEST, PARSER, is_literal, loses_cells

_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "code_inline": "cyan", "link": "underline"}
_NARROWEST = 6  # a nested block, or a table's column, is not squeezed into fewer cells


class _DoesNotFit(Exception):
    pass


def last_block(source: str) -> int:
    """Finds the line on which the last block starts. More text cannot change the blocks before it."""
    tokens = PARSER.parse(source[: source.rfind("\n") + 1])
    return max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)


class MarkdownLayout:
    """Lays out `source`, which holds no control characters, as `lines` of at most `width` cells."""

    def __init__(self, source: str, console: Console, width: int) -> None:
        self._source = source.split("\n")
        self._console = console
        self._bullet, self._bar, self._rule = "*|-" if console.options.ascii_only else "•▌─"
        self.lines: list[Text] = []
        self.has_table = False
        for node in SyntaxTreeNode(PARSER.parse(source)).children:
            try:
                lines = self._block(node, width)
            except (_DoesNotFit, RecursionError):
                lines = self._wrap(Text("\n".join(self._source[slice(*node.map or (0, 0))]).rstrip()), width)
            self.lines += [Text(), *lines] if self.lines else lines

    def _wrap(self, text: Text, width: int) -> list[Text]:
        return list(text.wrap(self._console, width, overflow="fold", tab_size=4))

    def _block(self, node: SyntaxTreeNode, width: int) -> list[Text]:
        if node.level > DEEPEST or width < _NARROWEST:
            raise _DoesNotFit
        match node.type:
            case "paragraph":
                return self._wrap(_inline(node), width)
            case "heading":
                text = _inline(node)
                text.stylize("bold underline" if node.tag in ("h1", "h2") else "bold")
                return self._wrap(text, width)
            case "fence" | "code_block":
                code = _code(node)
                if not re.fullmatch(r"[\w+#.-]*", node.info.strip()):  # more than a language's name
                    code = Text("\n").join([Text(node.info.strip(), "dim"), code])
                return [Text("  ") + line for line in self._wrap(code, width - 2)]
            case "hr":
                return [Text(self._rule * width, "dim")]
            case "blockquote":
                return [Text(f"{self._bar} ") + line for line in self._children(node, width - 2)]
            case "list_item":
                marker = f"{node.info}{node.markup} " if node.info else f"{self._bullet} "
                lines = self._children(node, width - len(marker))
                return [Text(" " * len(marker) if index else marker) + line for index, line in enumerate(lines)]
            case "table":
                return self._table(node, width)
        return self._children(node, width)

    def _children(self, node: SyntaxTreeNode, width: int) -> list[Text]:
        """Lays out a node's children, with a blank line between two wherever the source has one."""
        lines: list[Text] = []
        for child in node.children:
            if lines and child.map and not self._source[child.map[0] - 1].strip("> \t"):
                lines.append(Text())
            lines += self._block(child, width)
        return lines or [Text()]

    def _table(self, node: SyntaxTreeNode, width: int) -> list[Text]:
        header, *rows = (row.children for part in node.children for row in part.children)
        if len(header) * _NARROWEST > width or loses_cells(node, self._source):
            raise _DoesNotFit
        self.has_table = True
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for cell in header:
            right = cell.attrs.get("style") == "text-align:right"
            table.add_column(_inline(cell), justify="right" if right else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(_inline, row))
        lines = self._console.render_lines(table, self._console.options.update_width(width), pad=False)
        return [Text.assemble(*((part.text, part.style or "") for part in line)) for line in lines]


def _inline(node: SyntaxTreeNode) -> Text:
    if node.type in ("softbreak", "hardbreak"):
        return Text("\n")
    text = Text().join(map(_inline, node.children)) if node.children else Text(node.content if node.token else "")
    if node.type in ("em", "strong") and is_literal(node, text.plain):
        return Text.assemble(node.markup, text, node.markup)
    if node.type in _STYLES:
        text.stylize(_STYLES[node.type])
    if node.type == "link" and (target := " ".join(map(str, node.attrs.values()))) != text.plain:
        text.append(f" ({target})")
    return text


def _code(node: SyntaxTreeNode) -> Text:
    code = node.content.expandtabs(4).rstrip()
    text = Syntax("", (node.info.split() or ["text"])[0], theme="ansi_dark").highlight(code)
    text.rstrip()
    text.justify = None
    return text if text.plain == code else Text(code)  # some lexers rewrite their input
