"""Converts token ids and logits to and from the caller's kind of array: lists, NumPy or PyTorch."""

from typing import Any

from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks


def is_tensor(value: object) -> bool:
    return hasattr(value, "new_tensor")


def plain(value: Any, depth: int = 2) -> Any:
    """Converts arrays and their elements to lists and numbers, two axes deep, which is the most that any input has."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [plain(item, depth - 1) for item in value] if depth and isinstance(value, list | tuple) else value


def as_numpy(scores: Any) -> Any:
    """Returns a float32 copy."""
    import numpy as np

    return np.array(scores.detach().float().cpu().numpy() if is_tensor(scores) else scores, np.float32)


def id_rows(name: str, value: object, vocab_size: int) -> list[list[int]]:
    """Checks ids shaped [rows, n]. A flat list is one row."""
    rows = plain(value)
    if not isinstance(rows, list) or not rows:
        checks.refuse(name, value, "token ids shaped [1, n]")
    rows = [checks.token_ids(name, row, vocab_size) for row in (rows if isinstance(rows[0], list) else [rows])]
    if not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise ArgumentError(f"The rows of {name} must be equally long, and not empty")
    return rows


def like(example: Any, values: Any, dtype: str = "int64") -> Any:
    """Returns `values` as a tensor on the same device if `example` is one, and otherwise as a NumPy array."""
    if is_tensor(example):
        from tokenloom.compat._torch import torch

        return example.new_tensor(values, dtype=getattr(torch, dtype))
    import numpy as np

    from tokenloom.compat._numpy import HostArray

    return np.asarray(values, dtype).view(HostArray)


def to_tensors(rows: list[list[int]], return_tensors: object) -> Any:
    """Wraps rows of ids as `return_tensors` asks. Without PyTorch, "pt" gives an array that stands in."""
    if len(set(map(len, rows))) > 1:
        raise ArgumentError("The texts have different lengths, so return_tensors needs padding=True")
    if checks.one_of("return_tensors", return_tensors, ("pt", "np")) == "pt":
        try:
            from tokenloom.compat._torch import HostTensor, torch
        except ImportError:
            pass
        else:
            return torch.tensor(rows, dtype=torch.int64).as_subclass(HostTensor)
    return like(None, rows)
