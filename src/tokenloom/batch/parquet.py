"""Parquet, in and out. PyArrow is imported only when one is used."""

import contextlib
import importlib.util
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.batch.row_parser import RowParser
from tokenloom.errors import ArgumentError
from tokenloom.system.files import whole_file

INSTALL_RAY = "Install the ray extra: pip install '.[ray]' in Tokenloom's folder"

_READ_ROWS = 512
_GROUP_BYTES = 8 * 2**20  # of JSON


def check_installed() -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise ArgumentError(f"Parquet needs the pyarrow package. {INSTALL_RAY}")


def files_in(folder: Path) -> list[Path]:
    """Lists a folder's Parquet files by name, without those that writers hide."""
    found = [path for path in folder.rglob("*.parquet") if path.is_file()]
    shown = [path for path in found if not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts)]
    if not shown:
        raise ArgumentError(f"{folder} is a folder with no .parquet files. Name a file")
    return sorted(shown)


@contextlib.contextmanager
def _opened(file: BinaryIO, subject: str) -> Iterator[Any]:
    check_installed()
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ArgumentError(f"{subject} cannot be read as Parquet: {error}") from None


def column_names(file: BinaryIO, subject: str) -> list[str]:
    with _opened(file, subject) as table:
        return list(table.schema_arrow.names)


def read_rows(file: BinaryIO, subject: str, parser: RowParser | None) -> Iterator[dict[str, Any]]:
    """Yields the fields that `parser` reads, or without one every column."""
    with _opened(file, subject) as table:
        names = table.schema_arrow.names
        used = parser.used_columns(names) if parser else {name: name for name in names}
        for batch in table.iter_batches(_READ_ROWS, columns=list(used), use_threads=False):
            for cells in batch.to_pylist():
                yield {used[name]: value for name, value in cells.items()}


def result_schema() -> Any:
    """Returns the Arrow schema of a stored result, without `id` and `line`."""
    import pyarrow as pa

    token = [("id", pa.int32()), ("text", pa.string()), ("bytes", pa.list_(pa.uint8())), ("logprob", pa.float64())]
    candidates = pa.list_(pa.struct(token))
    return pa.schema(
        {
            "text": pa.string(),
            "finish_reason": pa.string(),
            "usage": pa.struct({"prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}),
            "seed": pa.uint64(),
            "token_ids": pa.list_(pa.int32()),
            "reasoning": pa.string(),
            "tool_calls": pa.list_(pa.struct({"id": pa.string(), "name": pa.string(), "arguments": pa.string()})),
            "tokens": pa.list_(pa.struct([*token, ("top", candidates), ("sampled_from", candidates)])),
            "error": pa.string(),
        }
    )


def groups_of(results: Path) -> Iterable[list[dict[str, Any]]]:
    with results.open("rb") as file:
        while lines := file.readlines(_GROUP_BYTES):
            yield [json.loads(line) for line in lines]


def write_results(results: Path, target: Path, columns: Any = None) -> None:
    """Converts JSON Lines to Parquet. A column has one type, so ids become text unless they are all integers."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    numbered = all(
        type(each["id"]) is int and abs(each["id"]) < 2**63 for group in groups_of(results) for each in group
    )
    first = next(iter(groups_of(results)))[0]
    place = [(name, pa.int64()) for name in ("line", "row") if name == "line" or name in first]
    schema = pa.schema([("id", pa.int64() if numbered else pa.string()), *(columns or result_schema()), *place])
    with whole_file(target) as file, pq.ParquetWriter(file, schema) as writer:
        for group in groups_of(results):
            records = group if numbered else [each | {"id": str(each["id"])} for each in group]
            writer.write_table(pa.Table.from_pylist(records, schema))
