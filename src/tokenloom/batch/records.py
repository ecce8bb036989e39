"""A job's rows, and their results as stored: a line of JSON each, with nothing that differs between runs."""

import json
import re
from collections.abc import Sequence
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
    is_request: bool = False  # in OpenAI's form, so it has the server's defaults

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
        failure = f"line {record.get('line')}: {record['error']}" if "error" in record else None
        return cls(data, tokens, failure, record.get("finish_reason") == "length")


def failed(row: Row, error: str) -> RowResult:
    return RowResult.of({"id": row.id, "line": row.line, "error": error.encode(errors="backslashreplace").decode()})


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
    if error:
        record |= {"line": row.line, "error": error}
    return RowResult.of(record, usage.completion_tokens)


def embedded(row: Row, vector: Sequence[float], tokens: int) -> RowResult:
    """Stores a vector, with the nine digits that give back a float32's bits."""
    start = RowResult.of({"id": row.id, "line": row.line, "prompt_tokens": tokens}).data.removesuffix(b"}\n")
    numbers = ", ".join(["%.9g"] * len(vector)) % tuple(vector)
    return RowResult(start + f', "embedding": [{numbers}]}}\n'.encode(), tokens, None, False)


def is_result_of(row: Row, record: dict[str, Any], first_seed: int) -> bool:
    """Whether a stored record is this row's. Ids need not be unique, so the line or the seed must match too."""
    if record.get("id") != row.id:
        return False
    if "error" in record or "embedding" in record:
        return record.get("line") == row.line
    seed = row.seed(first_seed)
    return row.error is not None or type(seed) is not int or record.get("seed") == seed % 2**64
