"""Markdown as a tree of elements, which the page builds one by one. No HTML is written, and so none is parsed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from markdown_it.tree import SyntaxTreeNode

from tokenloom.chat.markdown import DEEPEST, PARSER, is_literal, loses_cells

_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)


class Element(NamedTuple):
    """`detail` is a link's address, an item's number, a cell's alignment or a code block's language."""

    tag: str
    children: Sequence["Element | str"]
    detail: str = ""


class _LosesText(Exception):
    pass


def to_elements(source: str) -> list[Element | str]:
    """Returns the blocks of `source`. One that the parser would lose text from stays as it was written."""
    lines, elements = re.split(r"\r\n?|\n", source), list[Element | str]()
    for block in SyntaxTreeNode(PARSER.parse(source)).children:
        try:
            elements += _convert(block, lines, 0)
        except _LosesText:
            elements.append(Element("p", ["\n".join(lines[slice(*block.map or (0, 0))]).rstrip()]))
    return elements


def _convert(node: SyntaxTreeNode, lines: Sequence[str], depth: int) -> list[Element | str]:
    if depth > DEEPEST or (node.type == "table" and loses_cells(node, lines)):
        raise _LosesText
    children = [each for child in node.children for each in _convert(child, lines, depth + 1)]
    match node.type:
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "inline":
            return children
        case "code_inline":
            return [Element("code", [node.content])]
        case "fence" | "code_block":
            return [Element("pre", [node.content.removesuffix("\n")], node.info.strip())]
        case "em" | "strong" if is_literal(node, "".join(each.content for each in node.walk() if each.token)):
            return [node.markup, *children, node.markup]
        case "link":
            address = str(node.attrs["href"])
            title = [f" ({node.attrs['title']})"] if "title" in node.attrs else []
            if _WEB_ADDRESS.match(address):
                return [Element("a", children or [address], address), *title]
            return [*children, f" ({address})", *title]
        case "list_item":
            return [Element("li", children, node.info)]
        case "th" | "td":
            return [Element(node.tag, children, str(node.attrs.get("style", "")).removeprefix("text-align:"))]
    return [Element(node.tag, children)]
