"""Builds a row's prompt from its columns, as in `{product}: {review}`."""

import re
from collections.abc import Mapping

from tokenloom.batch.cells import cell_text, column_name
from tokenloom.errors import ArgumentError, literal
from tokenloom.inputs import checks
from tokenloom.pipeline.prompts import FilledText, Spans

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
DOUBLE_BRACES = "For a brace that is text, write {{ or }}"


class Template:
    """`names` maps each column that it reads to its spelling here."""

    def __init__(self, source: object) -> None:
        self.source = checks.text("template", source)
        self.names: dict[str, str] = {}
        self._parts: list[tuple[str, str | None]] = []  # a text, and the column after it
        done = 0
        for found in _BRACES.finditer(self.source):
            text, done = self.source[done : found.start()], found.end()
            if found[0] in ("{{", "}}"):
                self._parts.append((text + found[0][0], None))
            elif name := column_name(found[1] or ""):
                self._parts.append((text, name))
                self.names.setdefault(name, found[1])
            else:
                shown = literal(self.source[found.start() :][:30])
                raise ArgumentError(f"<opt:template> has a brace that names no column, at {shown!r}. {DOUBLE_BRACES}")
        if not self.names:
            raise ArgumentError("<opt:template> names no column. Put a column's name in braces, as in 'Rate: {review}'")
        self._parts.append((self.source[done:], None))

    def fill(self, cells: Mapping[str, object]) -> FilledText:
        """A cell that is left out is empty. Not all may be."""
        texts = {name: cell_text(cells.get(name)) for name in self.names}
        if not any(map(str.strip, texts.values())):
            raise ArgumentError(literal(f"The row has no {' or '.join(self.names.values())}"))
        whole, spans = "", []
        for text, name in self._parts:
            start, whole = len(whole) + len(text), whole + text + (texts[name] if name else "")
            spans.append(range(start, len(whole)))
        filled = FilledText(whole)
        filled.data = Spans(spans)
        return filled
