"""A row's result, as it is stored: a line of JSON with nothing in it that differs between runs."""

import json
import re
from dataclasses import asdict
from typing import Any, NamedTuple

from tokenloom.api.openai.logprobs import own_entries
from tokenloom.batch.rows import Row
from tokenloom.results import Completion

_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False).encode
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # these command a terminal, end a line or are not UTF-8


class Result(NamedTuple):
    data: bytes  # with its newline
    tokens: int  # generated
    failure: str | None
    cut_short: bool = False


def _line(record: dict[str, Any]) -> bytes:
    return (_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", _to_json(record)) + "\n").encode()


def describe_failure(line: object, error: object) -> str:
    return f"line {line}: {error}"


def failed(row: Row, error: str) -> Result:
    error = error.encode(errors="backslashreplace").decode()
    return Result(_line({"id": row.id, "line": row.line, "error": error}), 0, describe_failure(row.line, error))


def finished(row: Row, completion: Completion, error: str | None = None) -> Result:
    """With an `error` it is a failed row that keeps its reply."""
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
    failure = describe_failure(row.line, error) if error else None
    return Result(_line(record), usage.completion_tokens, failure, is_cut_short(record))


def is_cut_short(record: dict[str, Any]) -> bool:
    return record.get("finish_reason") == "length"


def is_result_of(row: Row, record: dict[str, Any], first_seed: int) -> bool:
    """Ids need not be unique, so the line or the seed counts too."""
    if record.get("id") != row.id:
        return False
    if "error" in record:
        return record.get("line") == row.line
    seed = row.seed(first_seed)
    return row.error is not None or type(seed) is not int or record.get("seed") == seed % 2**64
