"""The containers that hold tensors by name. A file's contents say which it is, whatever its name says."""

from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from tokenloom.checkpoint.files import FETCH_AGAIN, read_start
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError


class Container(NamedTuple):
    name: str  # of its module, which has `read_NAME` and is imported only when it is used
    stem: str  # of the file that Transformers writes
    suffixes: tuple[str, ...]
    fits: Callable[[bytes], bool]  # given a file's start


CONTAINERS = (  # the preferred one first
    Container("safetensors", "model", (".safetensors",), lambda start: start[8:9] == b"{"),
    Container("pytorch", "pytorch_model", (".bin", ".pt"), lambda start: start.startswith((b"PK\3\4", b"\x80"))),
)


def read_tensors(path: Path) -> dict[str, Tensor]:
    start, size = read_start(path, 64)
    if size <= 8:
        raise CheckpointError(f"{path} is cut off: it has only {size} bytes. {FETCH_AGAIN}")
    container = next((each for each in CONTAINERS if each.fits(start)), None)
    if path.suffix == ".safetensors" and not start.startswith(b"PK\3\4"):  # its reader can better say what is wrong
        container = CONTAINERS[0]
    if not container:
        raise CheckpointError(f"{path} is not a safetensors, PyTorch or GGUF file: it starts with {start[:16]!r}")
    return dict(getattr(import_module(f"{__package__}.{container.name}"), f"read_{container.name}")(path))


def read_shards(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        shard = read_tensors(path)
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(f"{path} repeats {min(repeated)!r} from another shard. They may be mixed up")
        tensors |= shard
    return tensors
