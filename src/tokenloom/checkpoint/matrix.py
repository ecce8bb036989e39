"""A weight matrix, float or quantised, that is read a few rows at a time. docs/weights.md describes the encodings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tokenloom.checkpoint.bit_fields import Gather, Value
from tokenloom.checkpoint.tensor import MappedFile, Tensor

if TYPE_CHECKING:
    import numpy.typing as npt

GROUP_MULTIPLE = 16
WHOLE_ROW = -1
_CHUNK_WEIGHTS = 2**22


@dataclass(frozen=True)
class Encoding:
    number: str
    bits: int = 0  # for float weights
    group: int | None = None
    offset: str = "centre"
    small_bits: int | None = None
    sub_block: int | None = None
    table: bytes | None = None
    levels: bytes | None = None  # 16 float32 values, in place of a table
    e4m3: bool = False  # the codes are 8-bit floats
    coding: str = "plain"
    codebook: bytes | None = None
    factor: float = 1.0  # multiplies every weight


class View(NamedTuple):
    """Rows of raw elements. Strides count elements."""

    data: memoryview
    row_stride: int
    column_stride: int

    @classmethod
    def of(cls, values: "npt.NDArray[Any]") -> Self:
        if not values.flags.forc:
            values = values.copy("K")
        rows, columns = (abs(stride) // values.itemsize for stride in values.strides)
        return cls(values.ravel("K").data.cast("B"), rows, columns)

    @classmethod
    def from_row(cls, tensor: Tensor, first: int) -> Self:
        return cls(tensor.data[first * tensor.strides[0] * tensor.item_bytes :], *tensor.strides)


class Blocks(NamedTuple):
    """Rows made of fixed-size blocks, each of which holds every part of its columns' encoding."""

    columns: int
    bytes: int
    encoding: Encoding
    gathers: Mapping[str, Gather]
    parity: bool = False  # each octet's last sign is left out, and makes the count of negative ones even

    @classmethod
    def of(cls, columns: int, size: int, encoding: Encoding, **fields: Sequence[Value]) -> Self:
        """`fields` locate each part of the encoding in a block, a byte at a time."""
        number = 1 if encoding.number == "e4m3" else 2
        widths = {"words": 4, "scales": number, "offsets": number}
        gathers = {name: Gather.of(values, widths.get(name, 1)) for name, values in fields.items()}
        return cls(columns, size, encoding, gathers)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix, [outputs, inputs], that stays in its files.

    `read(first, count)` gives those rows' "floats", or else their "words" (a stream of `code_bits` codes), "scales",
    and whichever of "offsets", "sub_scales" and "sub_minimums" the encoding has. With `blocks`, it gives their
    bytes as "blocks" instead. With an `order`, groups are runs of the columns that it lists, where -1 is padding.
    `group_size` is the file's own, for users to see.
    """

    shape: tuple[int, int]
    encoding: Encoding
    read: Callable[[int, int], Mapping[str, View]]
    files: tuple[MappedFile, ...]
    code_bits: int = 0
    order: memoryview | None = None
    group_size: int | None = None
    blocks: Blocks | None = None
    unrounded: bool = False  # such as a router: small, and never rounded

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        rows, columns = tensor.shape
        return cls(
            (rows, columns),
            Encoding(tensor.dtype),
            lambda first, count: {"floats": View.from_row(tensor, first)},
            (tensor.file,),
        )

    @classmethod
    def of_rows(cls, tensor: Tensor) -> Self:
        """The same, for `rows_from`."""
        return replace(cls.of(tensor), read=lambda first, count: {"floats": View.of(tensor.raw()[first:][:count])})

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def packed_columns(self) -> int:
        return self.shape[1] if self.order is None else len(self.order)

    @property
    def bits(self) -> int:
        return self.encoding.bits or (32 if self.encoding.number == "float32" else 16)

    def rows(self, wanted: range) -> Self:
        """Selects some rows, in rising order. Nothing is read or copied."""
        whole, step = self.read, wanted.step

        def read(first: int, count: int) -> dict[str, View]:
            views = whole(wanted[first], (count - 1) * step + 1)
            return {name: view._replace(row_stride=view.row_stride * step) for name, view in views.items()}

        return replace(self, shape=(len(wanted), self.shape[1]), read=read)

    def chunks(self, multiple: int = 1) -> Iterator[tuple[int, Mapping[str, View]]]:
        """Yields runs of rows, each with its length. Only the current run takes up memory."""
        rows, columns = self.shape
        run = max(1, _CHUNK_WEIGHTS * 16 // self.bits // (columns * multiple)) * multiple
        for first in range(0, rows, run):
            count = min(run, rows - first)
            yield count, self.read(first, count)
            for file in self.files:
                file.release()

    def equals(self, other: "Matrix") -> bool:
        """Whether two float matrices are plainly the same, byte for byte."""
        if self.encoding.bits or (self.encoding, self.shape) != (other.encoding, other.shape):
            return False
        for (count, ours), (_, theirs) in zip(self.chunks(), other.chunks(), strict=True):
            a, b, size = ours["floats"], theirs["floats"], count * self.shape[1] * self.bits // 8
            if not a[1:] == b[1:] == (self.shape[1], 1) or a.data[:size].tobytes() != b.data[:size].tobytes():
                return False
        return True


def rows_from(places: Sequence[tuple[Matrix, int]]) -> Matrix:
    """Joins rows of matrices that are encoded alike. A row's views must hold that row alone, as those of GGUF do."""
    like = places[0][0]
    number = 4 if like.encoding.number == "float32" else 2

    def read(first: int, count: int) -> dict[str, View]:
        rows, parts = [], dict[MappedFile, list[memoryview]]()
        for matrix, row in places[first : first + count]:
            rows.append(matrix.read(row, 1))
            parts.setdefault(matrix.files[0], []).extend(view.data for view in rows[-1].values())
        for file, own in parts.items():
            file.prefetch(own)
        joined = {name: memoryview(b"".join(row[name].data for row in rows)) for name in rows[0]}
        sizes = {name: {"blocks": 1, "words": 4}.get(name, number) for name in joined}
        return {name: View(data, len(data) // count // sizes[name], 1) for name, data in joined.items()}

    return replace(like, shape=(len(places), like.shape[1]), read=read, files=())
