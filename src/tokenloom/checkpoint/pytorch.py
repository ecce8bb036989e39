"""PyTorch's .pt, .pth and .bin files: the zip of version 1.6 and later, and the plain stream before it."""

import io
import math
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from tokenloom.checkpoint.files import FETCH_AGAIN
from tokenloom.checkpoint.tensor import MappedFile, Tensor, are_counts
from tokenloom.checkpoint.unpickle import RefusedPickleError, unpickle
from tokenloom.errors import CheckpointError

_ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class _ElementType:
    name: str
    bytes: int


@dataclass(frozen=True)
class _Storage:
    key: str
    type: _ElementType
    count: int


@dataclass(frozen=True)
class _TensorView:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: object) -> _TensorView:
    if not (
        isinstance(storage, _Storage)
        and all(map(are_counts, ([offset], shape, strides)))
        and len(shape) == len(strides)
    ):
        raise ValueError("a tensor is described wrongly")
    return _TensorView(storage, offset, tuple(shape), tuple(strides))


def _ordered_dict(pairs: Any = ()) -> dict[str, Any]:
    if len(pairs) > 2**16 or not all(isinstance(pair[0], str) for pair in pairs):
        raise ValueError("a dict is described wrongly")
    result = dict(pairs)
    if isinstance(pairs, list):
        pairs.clear()  # or a short pickle could have one long list copied over and over
    elif pairs:
        raise ValueError("a dict is described wrongly")
    return result


_TYPES = {
    "Double": _ElementType("float64", 8),
    "Float": _ElementType("float32", 4),
    "Half": _ElementType("float16", 2),
    "BFloat16": _ElementType("bfloat16", 2),
    "Long": _ElementType("int64", 8),
    "Int": _ElementType("int32", 4),
    "Short": _ElementType("int16", 2),
    "Char": _ElementType("int8", 1),
    "Byte": _ElementType("uint8", 1),
    "Bool": _ElementType("bool", 1),
}
_ALLOWED = {
    "collections.OrderedDict": _ordered_dict,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch.{name}Storage": type for name, type in _TYPES.items()},
}


def _read_pickle(stream: IO[bytes], storages: dict[str, _Storage]) -> Any:
    """Reads one pickle, and adds the storages that it names to `storages`."""

    def storage(identity: Any) -> _Storage:
        kind, element, key, _, count, *view = identity[:7]
        is_typed = isinstance(element, _ElementType) and isinstance(key, str) and are_counts([count])
        if kind != "storage" or not is_typed or any(view):
            raise ValueError("a storage is described wrongly")
        storages.setdefault(key, _Storage(key, element, count))
        return _Storage(key, element, count)

    return unpickle(stream, _ALLOWED, storage)


def _read_zip(file: MappedFile) -> tuple[Any, Callable[[str], memoryview]]:
    with zipfile.ZipFile(file.path) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def record(name: str) -> memoryview:
        if name not in entries:
            raise ValueError(f"it has no record {name[:80]!r}")
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(
                f"{file.path} has been compressed, which PyTorch never does. Save it again with torch.save"
            )
        # The local header's padding is not the one that the central directory shows.
        magic, name_length, extra_length = struct.unpack_from("<4s22xHH", file.bytes, entry.header_offset)
        if magic != _ZIP_MAGIC:
            raise ValueError(f"the record {name[:80]!r} is not where its directory says")
        return file.bytes[entry.header_offset + 30 + name_length + extra_length :][: entry.file_size]

    if "byteorder" in entries and record("byteorder")[:16].tobytes() != b"little":
        raise CheckpointError(f"{file.path} is big-endian, which Tokenloom does not read")
    return _read_pickle(io.BytesIO(record("data.pkl")[: 2**27]), {}), lambda key: record(f"data/{key}")


def _read_stream(file: MappedFile) -> tuple[Any, Callable[[str], memoryview]]:
    storages: dict[str, _Storage] = {}
    _, _, _, state, keys = (_read_pickle(cast(IO[bytes], file.map), storages) for _ in range(5))
    records, at = {}, file.map.tell()
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("a storage's name is not text")
        size = storages[key].count * storages[key].type.bytes
        records[key] = file.bytes[at + 8 :][:size]  # after its element count
        at += 8 + size
    return state, records.__getitem__


def _tensor(file: MappedFile, name: str, view: _TensorView, record: memoryview) -> Tensor:
    type, size = view.storage.type, math.prod(view.shape)
    last = view.offset + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    if size and max(last + 1, size) * type.bytes > len(record):
        raise ValueError(f"{name!r} reaches past the end of its storage")
    strides = tuple(stride if n > 1 else 1 for n, stride in zip(view.shape, view.strides, strict=True))
    return Tensor(name, file, record[view.offset * type.bytes :], type.name, type.bytes, view.shape, strides)


def read_pytorch(path: Path) -> dict[str, Tensor]:
    file = MappedFile(path)
    try:
        state, record = (_read_zip if file.bytes[:4] == _ZIP_MAGIC else _read_stream)(file)
        if not isinstance(state, dict):
            raise ValueError("it holds no dict of tensors")
        state = next((state[key] for key in ("state_dict", "model") if isinstance(state.get(key), dict)), state)
        return {
            str(name): _tensor(file, str(name), view, record(view.storage.key))
            for name, view in state.items()
            if isinstance(view, _TensorView)
        }
    except RefusedPickleError as error:
        raise CheckpointError(
            f"{path} {error}, which a file of plain weights has no need of. Tokenloom runs nothing from a "
            "checkpoint: save the model's state_dict alone, or use safetensors"
        ) from None
    except CheckpointError:
        raise
    except (
        zipfile.BadZipFile,
        ValueError,
        LookupError,
        TypeError,
        OSError,
        OverflowError,
        NotImplementedError,
        struct.error,
    ) as error:
        raise CheckpointError(f"{path} is cut off or damaged ({str(error)[:200]}). {FETCH_AGAIN}") from None
    finally:
        file.release()
