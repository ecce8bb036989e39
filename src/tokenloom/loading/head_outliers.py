"""Keeps as floats the columns of an output head that rounding to 8 bits would spoil."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, Encoding, Matrix, View
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.architecture import HeadOutliers, Linear, Norm

_SAMPLED_ROWS = 32
_LEAST_SPREAD = 1e-6
_LARGEST_SHARE = 8  # one column in so many, beyond the first 16


def _input_sizes(norm: Norm, width: int) -> Sequence[float]:
    """Returns how much the norm's own weights and bias enlarge each channel."""
    gains = norm.factors() or [1.0] * width
    biases = norm.bias.floats() if norm.bias else [0.0] * width
    return [abs(gain) + abs(bias) for gain, bias in zip(gains, biases, strict=True)]


def _sampled_columns(matrix: Matrix) -> list[tuple[float, ...]]:
    """Returns each column, sampled at rows spread through the matrix."""
    (rows, columns), number = matrix.shape, matrix.encoding.number
    views = (matrix.read(row, 1)["floats"] for row in range(0, rows, -(-rows // _SAMPLED_ROWS)))
    sample = (
        Tensor("", matrix.files[0], view.data, number, matrix.bits // 8, (columns,), (view.column_stride,)).floats()
        for view in views
    )
    return list(zip(*sample, strict=True))


def _spread(column: Sequence[float]) -> float:
    return math.dist(column, [math.fsum(column) / len(column)] * len(column))


def _over_median(sizes: Sequence[float]) -> list[float]:
    median = sorted(sizes)[len(sizes) // 2]
    return [size / median if median else 1.0 for size in sizes]


def _outlier_columns(head: Matrix, norm: Norm) -> Matrix | None:
    """Returns the head's outlier columns. A large input magnifies rounding errors, and a large weight coarsens a group.

    A column that barely varies is lost in its group's steps, and was likely trained to meet a massive channel of the
    residual stream. Floats are packed 16 columns at a time, so the next largest fill any room that is left.
    """
    width = head.shape[1]
    sample = _sampled_columns(head)
    weights = _over_median([math.hypot(*column) for column in sample])
    flatness = [1 / max(spread, _LEAST_SPREAD) for spread in _over_median(list(map(_spread, sample)))]
    ratios = list(map(max, weights, flatness, _over_median(_input_sizes(norm, width))))
    limit = min(max(math.sqrt(width) / 2, 4), 8)
    found = min(sum(ratio > limit for ratio in ratios), max(width // _LARGEST_SHARE, GROUP_MULTIPLE))
    count = min(-(-found // GROUP_MULTIPLE) * GROUP_MULTIPLE, width // 2)
    columns = array("i", sorted(sorted(range(width), key=lambda column: -ratios[column])[:count]))
    unrounded = head.bits == 32 and max(weights) > limit  # float16's steps would be too coarse at that size
    return replace(head, order=memoryview(columns), unrounded=unrounded) if columns else None


def _placement(columns: Sequence[int], width: int, like: Matrix) -> Matrix:
    """Returns the 0/1 matrix [width, len(columns)] that scatters the outliers back to their columns."""
    ones = array("f", [0]) * (width * len(columns))
    for index, column in enumerate(columns):
        ones[column * len(columns) + index] = 1

    def read(first: int, count: int) -> dict[str, View]:
        return {"floats": View(memoryview(ones)[first * len(columns) :].cast("B"), len(columns), 1)}

    return Matrix((width, len(columns)), Encoding("float32"), read, like.files, unrounded=True)


def with_head_outliers(config: BackendConfig) -> BackendConfig:
    """Splits the head's outlier columns from the rest, if it is rounded while loading and has any."""
    model = config.model
    if not (model.head and model.final_norm):
        return config
    if (whole := model.head.weight).encoding.bits or model.merge or not config.rounding_of(whole):
        return config
    if not (outlying := _outlier_columns(whole, model.final_norm)):
        return config
    assert outlying.order is not None
    others, tied = array("i", range(model.width)), model.embedding is whole
    for column in outlying.order:
        others[column] = -1
    rest = replace(whole, order=memoryview(others))
    outliers = HeadOutliers(Linear(outlying), Linear(_placement(outlying.order, model.width, whole)) if tied else None)
    head, embedding = replace(model.head, weight=rest), rest if tied else model.embedding
    return replace(config, model=replace(model, head=head, embedding=embedding, head_outliers=outliers))
