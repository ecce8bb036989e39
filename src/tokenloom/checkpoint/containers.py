"""Reads a file of tensors, whatever its name says."""

from collections.abc import Iterable
from pathlib import Path

from tokenloom.checkpoint.files import FETCH_AGAIN, read_start
from tokenloom.checkpoint.safetensors import read_safetensors
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError


def read_tensors(path: Path) -> dict[str, Tensor]:
    start, size = read_start(path, 64)
    if size <= 8:
        raise CheckpointError(f"{path} is cut off: it has only {size} bytes. {FETCH_AGAIN}")
    if start[8:9] == b"{" or (path.suffix == ".safetensors" and not start.startswith(b"PK\x03\x04")):
        return read_safetensors(path)

    from tokenloom.checkpoint import pytorch

    if not start.startswith((pytorch.ZIP_MAGIC, b"\x80")):
        raise CheckpointError(f"{path} is not a safetensors, PyTorch or GGUF file: it starts with {start[:16]!r}")
    return pytorch.read_pytorch(path)


def read_shards(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        shard = read_tensors(path)
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(f"{path} repeats {min(repeated)!r} from another shard. They may be mixed up")
        tensors |= shard
    return tensors
