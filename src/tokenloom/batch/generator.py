"""The callable for users' own Ray Data pipelines."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from tokenloom.batch import parquet
from tokenloom.batch.cells import as_integer
from tokenloom.batch.records import Row
from tokenloom.batch.row_parser import RowParser, read_row_options
from tokenloom.batch.runner import RowRunner, RunnerConfig
from tokenloom.batch.template import Template
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import with_paths
from tokenloom.loading.sources import Source
from tokenloom.options import Options


class BatchGenerator:
    """For `Dataset.map_batches`: loads one model in each actor, and adds the results' columns to each batch."""

    def __init__(
        self,
        source: Source,
        *,
        load_options: Mapping[str, Any] | None = None,
        column: str | None = None,
        template: str | None = None,
        chat: bool = False,
        system: str | None = None,
        row_options: Sequence[str] | None = None,
        prefix: str = "",
        **options: Unpack[Options],
    ) -> None:
        parquet.check_installed()
        self._prefix = checks.text("prefix", prefix)
        self._parser = RowParser(
            None if column is None else checks.text("column", column),
            checks.boolean("chat", chat),
            None if system is None else checks.text("system", system),
            () if row_options is None else read_row_options(row_options),
            template=None if template is None else Template(template),
            column_hint="column=",
        )
        loading = {"threads": _reserved_cpus(), **checks.variables("load_options", load_options or {})}
        self._runner = RowRunner(RunnerConfig(source, loading, options, chat or system is not None))

    def __call__(self, batch: Any) -> Any:
        """Takes a PyArrow table, pandas frame or dict of columns, and returns a table. A bad row gets an `error`."""
        import pyarrow as pa

        table, schema = _as_table(batch), parquet.result_schema()
        names = [self._prefix + name for name in schema.names]
        replaced = {"seed"}.intersection(self._parser.row_options)  # the result repeats a row's own
        if taken := [name for name in names if name in table.column_names and name not in replaced]:
            raise ArgumentError(f"The batch already has a column {taken[0]!r}. Set prefix, such as prefix='reply_'")
        used = self._parser.used_columns(table.column_names)
        self._parser.check_row_options(table.column_names)
        cells = table.select(list(used)).rename_columns(list(used.values())).to_pylist()
        rows = (self._row(fields) for fields in cells)
        records = [json.loads(result.data) for ready in self._runner.run(rows) for result in ready]
        for record, fields in zip(records, cells, strict=True):
            if type(own := as_integer(fields.get("seed"))) is int and own != -1:  # a row that failed keeps it too
                record.setdefault("seed", own % 2**64)
        table = table.drop_columns([name for name in names if name in table.column_names])
        for name, column in zip(names, pa.Table.from_pylist(records, schema).columns, strict=True):
            table = table.append_column(name, column)
        return table

    def _row(self, fields: dict[str, Any]) -> Row:
        """Makes a row whose seed comes from the row alone, since a batch does not know its place in the data."""
        id = as_integer(fields.get("id"))  # in pandas and NumPy, one gap turns a batch's integers into floats
        if not (self._parser.template and "id" in self._parser.template.names):
            fields.pop("id", None)
        row = self._parser.parse(0, 0, fields, cells=True)
        if type(id) is int:
            row.index = id
        else:
            content = json.dumps([id, row.prompt], sort_keys=True, default=str)
            row.index = int.from_bytes(hashlib.sha256(content.encode()).digest()[:6])
        row.prompt = with_paths(row.prompt)
        return row


def _reserved_cpus() -> int | None:
    ray = sys.modules.get("ray")
    if not ray or not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))


def _as_table(batch: Any) -> Any:
    import pyarrow as pa

    if isinstance(batch, pa.Table):
        return batch
    if not isinstance(batch, Mapping) and not (hasattr(batch, "items") and hasattr(batch, "columns")):
        checks.refuse("A batch", batch, "a dict of columns, a PyArrow table or a pandas frame")
    named = [(str(name), _as_column(name, values)) for name, values in batch.items()]
    if len({len(column) for _, column in named}) > 1:
        raise ArgumentError("The batch's columns have different lengths")
    return pa.table([column for _, column in named], [name for name, _ in named])


def _as_column(name: object, values: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, str | bytes | Mapping):
        checks.refuse(f"The column {name!r}", values, "a list or an array, with a value for each row")
    try:
        return pa.array(values.tolist() if getattr(values, "ndim", 1) > 1 else values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(
            f"PyArrow cannot hold the column {name!r}: {error}. Give its values one type, or write them as JSON text"
        ) from None
