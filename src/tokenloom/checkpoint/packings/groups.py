"""What the group-quantised formats share: bit streams, and columns that belong to groups."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW, Encoding, Matrix, View
from tokenloom.checkpoint.tensor import MappedFile, Tensor
from tokenloom.checkpoint.weights import Weights

Values: TypeAlias = npt.NDArray[Any]
WORDS = ("int32", "uint32")


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: Values, bits: int, count: int) -> Values:
    """Unpacks the first `count` fields of each row's bit stream."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([data >> shift & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
        return fields.reshape(len(data), -1)[:, :count]
    stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    return np.bitwise_or.reduce([stream[:, bit::bits] << bit for bit in range(bits)])  # type: ignore[no-any-return]


def bits_from_words(weights: Weights, name: str, words: int, inputs: int, among: Iterable[int]) -> int:
    for bits in among:
        if words == words_for(inputs, bits):
            return bits
    weights.refuse(name, f"has {words} words for {inputs} inputs, which fits none of {sorted(among)} bits")


@dataclass(frozen=True)
class Groups:
    size: int  # as users know it
    width: int  # packed columns that share a scale
    order: Values | None = None  # each packed column's input, or -1
    sources: Values | None = None  # with an order, each packed group's index in the file

    def packed(self, values: Values) -> Values:
        """Reorders [rows, groups in the file] into the packed groups."""
        return values if self.sources is None else values[:, self.sources]


def round_up(count: int) -> int:
    return -(-count // GROUP_MULTIPLE) * GROUP_MULTIPLE


def find_groups(
    weights: Weights, layer: str, inputs: int, count: int, stated: Iterable[object], index: Tensor | None
) -> Groups:
    """Works out a layer's groups. A stored index wins, and inputs / count comes last, as a group may be short."""
    sizes = [size for size in stated if type(size) is int and size > 0]
    likely = sizes + [2**power for power in range(25)]
    size = inputs if count == 1 else next((s for s in likely if -(-inputs // s) == count), -(-inputs // count))
    plain = np.arange(inputs) // size
    group_of = plain if index is None else index.raw().astype(np.int64)
    if index is not None and not 0 <= group_of.min() <= group_of.max() < count:
        weights.refuse(index.name, f"has an index out of range: the layer has {count} groups")
    if count > inputs or (index is None and plain[-1] != count - 1):
        weights.refuse(layer, f"has {count} groups, which no group size gives for {inputs} inputs")

    width, shown = round_up(size), size if count > 1 else next((s for s in sizes if s >= inputs), WHOLE_ROW)
    if (width == size or count == 1) and plain[-1] == count - 1 and np.array_equal(group_of, plain):
        return Groups(shown, width)
    # Columns are sorted by group. Each group takes whole packed groups, as many as it needs.
    members = np.bincount(group_of, minlength=count)
    slots = -(-members // width)
    sorted_inputs = np.argsort(group_of, kind="stable")
    shift = (np.cumsum(slots) - slots) * width - (np.cumsum(members) - members)
    places = np.arange(inputs) + shift[group_of[sorted_inputs]]
    order = np.full(places[-1] + 1, -1, np.int32)
    order[places] = sorted_inputs
    return Groups(shown, width, order, np.repeat(np.arange(count), slots))


def grouped_matrix(
    shape: tuple[int, int],
    bits: int,
    groups: Groups,
    words: Callable[[int, int], View],
    scales: Tensor,
    zeros: Callable[[], Values] | None,
    files: Iterable[MappedFile],
) -> Matrix:
    """Makes scale * (code - zero). `scales` and `zeros()` are [outputs, groups]; no zeros means the middle code."""
    offset = "centre" if zeros is None else "zero_point"
    encoding = Encoding(scales.dtype, bits, groups.width, offset, None if zeros is None else 4 if bits <= 4 else 8)

    def read(first: int, count: int) -> dict[str, View]:
        sides = {"scales": scales.raw()} | ({} if zeros is None else {"offsets": zeros()})
        views = {name: View.of(groups.packed(values[first : first + count])) for name, values in sides.items()}
        return views | {"words": words(first, count)}

    files = tuple(dict.fromkeys([*files, scales.file]))
    for file in files:
        file.release()
    return Matrix(shape, encoding, read, files, bits, None if groups.order is None else groups.order.data, groups.size)
