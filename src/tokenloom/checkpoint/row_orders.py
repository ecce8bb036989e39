"""Orders of rows that other layouts store differently. Entry i is the stored row that Transformers has at i."""

from typing import Any

import numpy as np
import numpy.typing as npt


def from_rotary_pairs(rows: int, heads: int) -> npt.NDArray[Any]:
    """Meta and GGUF rotate neighbours. Transformers puts each head's even rows before its odd ones."""
    return np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).ravel()


def from_thirds(rows: int, heads: int) -> npt.NDArray[Any]:
    """From all queries, keys and values in turn, to BLOOM's query, key and value head by head."""
    return np.arange(rows).reshape(3, heads, -1).swapaxes(0, 1).ravel()
