"""A job's rows, and their results as stored: a line of JSON each, with nothing that differs between runs."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tokenloom.api.openai.logprobs import own_entries
from tokenloom.results import Completion

_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False).encode
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # these command a terminal, end a line or are not UTF-8


@dataclass(slots=True)
class Row:
    """One request. `index` counts from 0, bad rows too. `line` is where it starts in its file. No option is None."""

    index: int
    line: int
    id: str | int
    prompt: object = None
    options: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    request: Mapping[str, Any] | None = None  # the row itself, if it is in OpenAI's form
    sheet_row: int | None = None  # its number in a spreadsheet
    checksum: str | None = None  # of what the job reads of it. Jobs before version 3 have none

    @property
    def place(self) -> dict[str, Any]:
        """The fields that join a result to this row."""
        found = {"line": self.line, "row": self.sheet_row, "checksum": self.checksum}
        return {name: value for name, value in found.items() if value is not None}

    def seed(self, first: int) -> object:
        return self.options.get("seed", (first + self.index) % 2**64)


class UnreadableRow(NamedTuple):
    """Stands for the fields of a row that cannot be read. Its `id` may still be known."""

    problem: str
    id: object = None


class RowResult(NamedTuple):
    data: bytes  # with its newline
    tokens: int  # generated, or embedded
    failure: str | None
    cut_short: bool

    @classmethod
    def of(cls, record: dict[str, Any], tokens: int = 0, data: bytes | None = None) -> "RowResult":
        """Encodes a record, unless it was read from `data`."""
        data = data or (_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", _to_json(record)) + "\n").encode()
        error = record.get("error")
        failure = f"line {record.get('line')}: {error.get('message') if isinstance(error, dict) else error}"
        return cls(data, tokens, None if error is None else failure, _is_cut(record))


def _is_cut(record: dict[str, Any]) -> bool:
    match record:
        case {"response": {"body": {"choices": [{"finish_reason": "length"}]} | {"status": "incomplete"}}}:
            return True
    return record.get("finish_reason") == "length"


def failed(row: Row, error: str) -> RowResult:
    return RowResult.of({"id": row.id, **row.place, "error": error.encode(errors="backslashreplace").decode()})


def finished(row: Row, completion: Completion, error: str | None = None) -> RowResult:
    """Stores a reply. With an `error`, the row counts as failed but keeps its reply."""
    usage = completion.usage
    record: dict[str, Any] = {
        "id": row.id,
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "usage": {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens},
        "seed": completion.seed % 2**64,
        "token_ids": completion.token_ids,
    }
    if completion.reasoning:
        record["reasoning"] = completion.reasoning
    if completion.tool_calls:
        record["tool_calls"] = [asdict(call) for call in completion.tool_calls]
    if completion.tokens is not None:
        record["tokens"] = own_entries(completion.tokens)
    if error or row.checksum:
        record |= row.place | ({"error": error} if error else {})
    return RowResult.of(record, usage.completion_tokens)


def embedded(row: Row, vector: Sequence[float], tokens: int) -> RowResult:
    """Stores a vector, with the nine digits that give back a float32's bits."""
    start = RowResult.of({"id": row.id, **row.place, "prompt_tokens": tokens}).data.removesuffix(b"}\n")
    numbers = ", ".join(["%.9g"] * len(vector)) % tuple(vector)
    return RowResult(start + f', "embedding": [{numbers}]}}\n'.encode(), tokens, None, False)


def is_result_of(row: Row, record: dict[str, Any], first_seed: int) -> bool:
    """Whether a stored record answers this row. Without checksums, the id and the line or the seed must match."""
    if row.checksum:
        return record.get("checksum") == row.checksum
    if record.get("id") != row.id:
        return False
    if "error" in record or "embedding" in record:
        return record.get("line") == row.line
    seed = row.seed(first_seed)
    return row.error is not None or type(seed) is not int or record.get("seed") == seed % 2**64


def moved_to(row: Row, record: dict[str, Any]) -> dict[str, Any]:
    """Returns a row's record as it must be where the row now is."""
    name = "custom_id" if "custom_id" in record else "id"
    return record | {name: row.id if name == "id" else str(row.id)} | row.place if row.checksum else record
