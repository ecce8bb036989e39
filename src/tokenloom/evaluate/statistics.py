"""Per-token losses and KL divergences, and their means and standard errors."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.pipeline.scoring import Logits

Float64Array: TypeAlias = npt.NDArray[np.float64]

_ROWS = 4  # in float64 at once
_BLOCK_TOKENS = 128


def compare(own: Iterator[Logits], reference: Iterator[Logits], targets: Sequence[int]) -> Float64Array:
    """Returns [4, tokens]: each model's loss, the KL from the reference, and 1 where their likeliest tokens agree.

    `own` and `reference` yield logits for the same positions, in chunks of any size.
    """
    found = np.empty((4, len(targets)))
    ours = theirs = np.empty((0, 0), np.float32)
    done = 0
    while done < len(targets):
        ours = ours if len(ours) else next(own)
        theirs = theirs if len(theirs) else next(reference)
        count = min(len(ours), len(theirs), _ROWS)
        found[:, done : done + count] = _compare_rows(ours[:count], theirs[:count], targets[done : done + count])
        ours, theirs, done = ours[count:], theirs[count:], done + count
    return found


def _compare_rows(own: Logits, reference: Logits, targets: Sequence[int]) -> Float64Array:
    (ours, _), (theirs, weights) = _softmax(own), _softmax(reference)
    rows = np.arange(len(targets))
    losses = -ours[rows, targets], -theirs[rows, targets]
    if own.shape != reference.shape:  # the rest of the wider one is padding
        shared = min(own.shape[1], reference.shape[1])
        (ours, _), (theirs, weights) = _softmax(own[:, :shared]), _softmax(reference[:, :shared])
    kl = np.einsum("ij,ij->i", weights, theirs - ours).clip(0)
    return np.stack([*losses, kl, ours.argmax(1) == theirs.argmax(1)])


def _softmax(logits: Logits) -> tuple[Float64Array, Float64Array]:
    """Log-probabilities and probabilities."""
    shifted = np.subtract(logits, logits.max(1, keepdims=True), dtype=np.float64)
    powers = np.exp(shifted)
    total = powers.sum(1, keepdims=True)
    shifted -= np.log(total)
    powers /= total
    return shifted, powers


def mean_and_error(windows: Sequence[Sequence[float] | Float64Array]) -> tuple[float, float | None]:
    """Returns the mean and its standard error, which takes whole windows as samples since near tokens are correlated.

    Short windows are joined. With one sample, there is no error to give.
    """
    sums, counts = [0.0], [0]
    for values in windows:
        if counts[-1] >= _BLOCK_TOKENS:
            sums.append(0.0)
            counts.append(0)
        sums[-1] += math.fsum(values)
        counts[-1] += len(values)
    blocks, tokens = len(counts), sum(counts)
    mean = math.fsum(sums) / tokens
    if blocks < 2:
        return mean, None
    spread = math.fsum((total - mean * count) ** 2 for total, count in zip(sums, counts, strict=True))
    return mean, math.sqrt(spread * blocks / (blocks - 1)) / tokens


def percentile(windows: Sequence[Float64Array], rank: float) -> float:
    return float(np.percentile(np.concatenate(windows), rank))
