"""Reads a matrix of any encoding as floats, through the native kernels."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from tokenloom import _native
from tokenloom.backends.cpu.packing import PackedMatrix, Rounding
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.matrix import Encoding, Matrix, View
from tokenloom.models.ngrams import NgramTable
from tokenloom.system.mapping import reserve


def decoded(matrix: Matrix, rounding: Rounding | None, runtime: Runtime) -> npt.NDArray[np.float32]:
    """Returns the weights that a product with the matrix would use. Each row is looked up as if it were a token's."""
    packed, rows = PackedMatrix(matrix, rounding), matrix.shape[0]
    packed.pack(runtime, memory := reserve(packed.bytes, "the weights"))
    found, program = np.empty((rows, matrix.packed_columns), np.float32), runtime.program()
    out = {"data": found.reshape(-1).data, "width": matrix.packed_columns}
    program.add("embed", {"table": packed.args | {"data": memory}, "out": out})
    tokens, pages = array("i", range(rows)), array("i", range(-(-rows // _native.PAGE_TOKENS)))
    program.run({"sequences": [{"tokens": tokens, "pages": pages, "start": 0, "count": rows, "wanted": 0}]})
    if matrix.order is None:
        return found
    order, weights = np.frombuffer(matrix.order, np.int32), np.zeros(matrix.shape, np.float32)
    weights[:, order[order >= 0]] = found[:, order >= 0]
    return weights


def transposed(matrix: Matrix, runtime: Runtime) -> Matrix:
    """Returns a small matrix's transpose in float32. It is decoded only while it is being read."""

    def read(first: int, count: int) -> dict[str, View]:
        return {"floats": View.of(decoded(matrix, None, runtime).T[first : first + count])}

    return Matrix((matrix.shape[1], matrix.shape[0]), Encoding("float32"), read, matrix.files)


def ngram_embeddings(
    table: NgramTable, spans: Iterable[tuple[Sequence[int], int, int]], runtime: Runtime
) -> npt.NDArray[np.float32]:
    """Returns [tokens, width], for the spans that `NgramTable.gathered` takes."""
    return decoded(table.gathered(spans), None, runtime).reshape(-1, table.width)
