"""A table's cells, which may spell an option's value as text, and the names of its columns."""

import json
import math
import re
from datetime import datetime, time
from typing import Any

from tokenloom.errors import ArgumentError
from tokenloom.inputs.strict_json import parse_json
from tokenloom.options import OPTIONS

_PLAIN_CELLS = ("str", "document")  # these three tables are by `Option.syntax`
_PLAIN_OR_JSON_CELLS = {"texts": r"""\[\s*["'\]]""", "choice": r"\{"}  # how their JSON, or Python's, starts
_SCHEMA_CELLS = ("schema", "schemas")
_CHAT_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# A comma is a decimal point, but not in 1,000, which is either.
_NUMBER = re.compile(r"[-+]?(0,\d+|\d+,\d\d?|(\d{1,20}\.?|\d*\.\d+)([eE][-+]?\d+)?)", re.ASCII)


def column_name(title: str) -> str:
    """Normalises a column's title: `Max Tokens` becomes `max_tokens`."""
    return re.sub(r"[\s-]+", "_", title.strip().casefold())


def spells_a_chat(cell: object) -> bool:
    return isinstance(cell, str) and _CHAT_CELL.match(cell) is not None


def is_blank(value: object) -> bool:
    return value == "" or (isinstance(value, float) and math.isnan(value))


def cell_text(value: object) -> str:
    """Spells a value of JSON, Parquet or a workbook as a cell of CSV."""
    if value is None or is_blank(value):
        return ""
    if isinstance(value, datetime) and value.time() == time() and not value.tzinfo:
        return str(value.date())
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(as_integer(value))


def without_nulls(value: Any) -> Any:
    """Drops null fields, since in a Parquet column of structures each has the fields of all."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def option_value(name: str, value: object) -> object:
    """Reads an option's value from a cell. None means unset."""
    syntax = OPTIONS[name].syntax
    if not isinstance(value, str):
        if syntax in _SCHEMA_CELLS:
            raise ArgumentError(
                f"{name} must be JSON text: a column of structures mixes its rows' keys and their order"
            )
        return without_nulls(value)
    text = value.strip()
    if syntax in _PLAIN_CELLS or not re.match(_PLAIN_OR_JSON_CELLS.get(syntax, ""), text):
        return value
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    return parse_json(text, name) if text.startswith(("{", "[")) else value if text else None


def as_integer(value: object) -> object:
    """Turns a whole float into an int, since a column of integers that has gaps is saved as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
