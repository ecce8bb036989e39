"""Converts a finished job's vectors from JSON Lines to Parquet, or to one NumPy array."""

import math
from pathlib import Path

from tokenloom.batch import parquet
from tokenloom.system.files import whole_file


def _write_parquet(results: Path, target: Path) -> None:
    import pyarrow as pa

    columns = [("embedding", pa.list_(pa.float32())), ("prompt_tokens", pa.int64()), ("error", pa.string())]
    parquet.write_results(results, target, columns)


def _write_array(results: Path, target: Path) -> None:
    """A row that failed is NaN, so that the others keep their places."""
    import numpy as np

    vectors = (each["embedding"] for group in parquet.groups_of(results) for each in group if "embedding" in each)
    width = len(next(vectors, ()))
    with results.open("rb") as lines, whole_file(target) as file:
        shape = sum(1 for _ in lines), width
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for group in parquet.groups_of(results):
            file.write(np.array([each.get("embedding") or [math.nan] * width for each in group], "<f4").tobytes())


WRITERS = {".parquet": _write_parquet, ".npy": _write_array}
