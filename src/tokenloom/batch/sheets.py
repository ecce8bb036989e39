"""Writes the input again as CSV, with each row's answer beside it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tokenloom.batch.cells import cell_text, column_name
from tokenloom.batch.inputs import JobInput
from tokenloom.batch.records import UnreadableRow
from tokenloom.errors import ArgumentError, literal
from tokenloom.inputs.strict_json import json_or_none
from tokenloom.system.files import write_whole

MAX_COLUMNS = 16_384  # as in Excel
_WHERE_ANY = ("reasoning", "tool_calls", "error")  # columns that are there only if some row has one
_SAMPLE_ROWS = 1000
_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r]")
_RUNS = re.compile(r"\s*(=|[-+@].*[(|])", re.DOTALL)  # a formula that could do anything, unlike "- a" or "@name"
_NUMBER = re.compile(r" *[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?%? *", re.ASCII)
_NEEDS_QUOTES = re.compile('[",;|\t\r\n]')  # a spreadsheet may split at any of these, whichever the file uses


def schema_fields(schema: Mapping[str, Any]) -> list[str]:
    """Lists the properties that a reply may have at its top level, through local references and alternatives."""
    names, pending, seen = dict[str, None](), [schema], set[int]()
    while pending:
        if not isinstance(node := pending.pop(0), Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        names |= dict.fromkeys(node["properties"] if isinstance(node.get("properties"), Mapping) else ())
        pending += [
            each for key in ("allOf", "anyOf", "oneOf") if isinstance(node.get(key), list) for each in node[key]
        ]
        if str(node.get("$ref")).startswith("#/"):
            target: Any = schema
            for key in node["$ref"][2:].split("/"):
                target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
            pending.append(target)
    return list(names)


def _models_cell(value: object, point: str) -> str:
    """Spells what a model wrote. An apostrophe keeps it from being a formula, unless it is a plain number."""
    text = cell_text(value).replace("\0", "\ufffd")
    if isinstance(value, float):
        return text.replace(".", point)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _records(results: Path) -> Iterator[dict[str, Any]]:
    with results.open("rb") as file:
        yield from map(json.loads, file)


class Sheet:
    """The CSV output of a job. Making one refuses a column that would share its name with one of the user's."""

    def __init__(self, source: JobInput, schema: Mapping[str, Any] | None, prefix: str, is_tsv: bool) -> None:
        self._source, self._prefix, self._fields = source, prefix, schema_fields(schema or {})
        table = source.csv_table()
        self._delimiter = "\t" if is_tsv else (table and table.delimiter) or ","
        if table:
            self._title, width = table.title, table.width
            if source.format == "xlsx":
                width = max(width, *(len(record.cells) for record in table))
            self._names = table.names + [""] * (width - len(table.names))
        else:
            objects = (fields for fields, _ in source.whole_rows() if isinstance(fields, dict))
            self._title, self._names = [], list(dict.fromkeys(chain.from_iterable(objects))) or ["prompt"]
        if len(self._names) + len(self._fields) > MAX_COLUMNS:
            raise ArgumentError(f"The output would have over {MAX_COLUMNS:,} columns. Write JSON Lines instead")
        own = {column_name(name): name for name in self._names}
        for name in ("text", *self._fields, "error"):
            if (taken := own.get(column_name(prefix + name))) is not None:
                raise ArgumentError(
                    f"The output's column {literal(repr(prefix + name))} would have the name of the input's "
                    f"{literal(repr(taken))}. Give a prefix for the new columns, such as --prefix answer_"
                )

    def write(self, results: Path, target: Path) -> None:
        write_whole(target, (text.encode(errors="replace") for text in chain("\ufeff", self._lines(results))))

    def _lines(self, results: Path) -> Iterator[str]:
        found = {name for record in _records(results) for name in _WHERE_ANY if name in record}
        others, point = [name for name in _WHERE_ANY if name in found], self._decimal_point()
        added = [self._free("text"), *(self._prefix + name for name in self._fields), *map(self._free, others)]
        names = self._inert(self._names)
        yield from map(self._line, [*map(self._inert, self._title), names + added])
        records = _records(results)
        for cells, is_row in self._rows():
            own = self._inert(cells) + [""] * (len(self._names) - len(cells))
            if is_row:
                record = next(records)
                reply = json_or_none(record.get("text", "")) if self._fields else None
                fields = map((reply if isinstance(reply, dict) else {}).get, self._fields)
                values = [record.get("text"), *fields, *map(record.get, others)]
                yield self._line(own + [_models_cell(value, point) for value in values])
            elif any(map(str.strip, cells)):  # the header again
                yield self._line(own + added)
            else:  # an empty line stays one, since some readers skip those
                yield self._line(own + [""] * len(added) if cells or self._source.format == "xlsx" else [])
        self._source.check_unchanged()

    def _inert(self, cells: list[str]) -> list[str]:
        """A CSV file's formulas are its user's own. In any other input they were text, and must stay so."""
        return cells if self._source.format == "csv" else [f"'{cell}" if _RUNS.match(cell) else cell for cell in cells]

    def _free(self, name: str) -> str:
        """Names one of our own columns, which gives way to the schema's and the user's."""
        name, taken = self._prefix + name, {*self._names, *(self._prefix + each for each in self._fields)}
        while name in taken:
            name += "_"
        return name

    def _rows(self) -> Iterator[tuple[list[str], bool]]:
        """Yields the input's cells, and whether they have a result. What would overflow a row joins its last cell."""
        if table := self._source.csv_table():
            last = len(self._names) - 1
            for _, _, cells, fields in table:
                rest = cells[last:] if isinstance(fields, UnreadableRow) else cells[last : last + 1]
                yield cells[:last] + [(table.delimiter or "").join(rest)] * bool(rest), fields is not None
            return
        for fields, text in self._source.whole_rows():
            cells = [cell_text(fields.get(name)) for name in self._names] if isinstance(fields, dict) else [text]
            yield (cells, True) if fields is not None or text.strip() else ([], False)

    def _decimal_point(self) -> str:
        """Returns the one that the input's numbers have."""
        cells = (cell for row, _ in islice(self._rows(), _SAMPLE_ROWS) for cell in row)
        points = {found[1] for cell in cells if (found := re.fullmatch(r"-?\d+([.,])\d+", cell))}
        return "," if points == {","} and self._delimiter != "," else "."

    def _line(self, cells: Iterable[str]) -> str:
        quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
        return self._delimiter.join(quoted) + "\r\n"
