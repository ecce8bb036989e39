"""Orders of rows that other layouts store differently. Entry i is the stored row that Transformers has at i.

Rows that do not divide among the heads raise ValueError.
"""


def _run_length(rows: int, runs: int) -> int:
    if rows % runs:
        raise ValueError(f"{rows} is not a multiple of {runs}")
    return rows // runs


def from_rotary_pairs(rows: int, heads: int) -> list[int]:
    """Puts each head's even rows before its odd ones, as Transformers does. Meta and GGUF rotate neighbours."""
    dim = 2 * _run_length(rows, 2 * heads)
    return [row for head in range(0, rows, dim) for odd in (0, 1) for row in range(head + odd, head + dim, 2)]


def from_thirds(rows: int, heads: int) -> list[int]:
    """Reorders all queries, keys and values in turn into BLOOM's query, key and value head by head."""
    dim = _run_length(rows, 3 * heads)
    return [(third * heads + head) * dim + i for head in range(heads) for third in range(3) for i in range(dim)]
