"""Compares two descriptions of a model in all but the values of their weights."""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.gguf_keys import plain_powers
from tokenloom.models.positions import Rope

# These say how weights are stored, or matter only to pictures and to the default context.
_FREE = {"offset", "log_rates", "tiled", "lookahead", "context_length"}


def _described(value: object) -> object:
    if isinstance(value, Rope):
        return {"frequencies": value.frequencies(plain_powers).tolist(), "gain": value.gain, "long": value.long_rope}
    if isinstance(value, Matrix | Tensor):
        return {"size": value.size}
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value) if each.name not in _FREE}
    return dict(enumerate(value)) if isinstance(value, tuple | list) else value


def differences(ours: object, theirs: object, place: str = "") -> Iterator[str]:
    """Yields each place at which they differ, such as "layers.1.mixer.window"."""
    ours, theirs = _described(ours), _described(theirs)
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for name in ours:
            yield from differences(ours[name], theirs[name], f"{place}.{name}".lstrip("."))
    elif isinstance(ours, int | float) and isinstance(theirs, int | float):
        if not math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=1e-20) and min(ours, theirs) < 1e9:  # or no limit
            yield place
    elif ours != theirs:
        yield place
