"""Pictures as users pass them, decoded to what a viewer would show."""

import base64
import binascii
import hashlib
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from tokenloom.errors import ArgumentError, literal
from tokenloom.inputs import checks

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 * 2**20
PART_TYPES = ("image", "image_url")
# Some of Pillow's other readers run outside programs. HEIF is there only if the user's program has registered it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "HEIF")
_SOURCES = ("image_url", "image", "url", "path")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_REMOTE = re.compile(r"(?!file:)[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)
_ORIENTATION = 0x0112
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|mif1)", re.DOTALL)


def _too_large(name: str, size: str) -> ArgumentError:
    return ArgumentError(
        f"{name} has {size} pixels, and the limit is {MAX_PIXELS:,}. Scale it down", code="bad_picture"
    )


def _as_shown(name: str, image: "Image") -> "Image":
    """Decodes a picture to upright RGB. What is transparent becomes white, as in Transformers."""
    from PIL import Image

    if not image.width * image.height:
        raise ArgumentError(f"{name} has no pixels", code="bad_picture")
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name, f"{image.width:,} by {image.height:,}")
    image.load()  # which turns a TIFF by itself
    turn = None
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # viewers pass over damaged EXIF data too
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    image = image.transpose(Image.Transpose[turn]) if turn else image.copy()
    if image.mode.startswith(("I", "F")):  # which Pillow's own conversion would cut off at 255
        import numpy as np

        levels = np.nan_to_num(np.asarray(image, np.float32))
        is_wide, most = image.mode.startswith("I;16"), levels.max()  # other modes do not say what white is
        white = 65535 if is_wide or most > 255 else 1 if most <= 1 and image.mode == "F" else 255
        levels[levels == image.info.get("transparency")] = white
        image = Image.fromarray((levels * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _decoding(name: str, data: bytes = b"") -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (ArgumentError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, "too many") from None
    except UnidentifiedImageError:
        problem = "is in HEIC, which is not read. Export it as JPEG" if _HEIC.match(data) else ""
        problem = problem or f"is damaged, or is not in one of the formats {', '.join(_FORMATS[:-1])}"
        raise ArgumentError(f"{name} {problem}", code="bad_picture") from None
    except Exception as error:  # a decoder can fail in any way
        raise ArgumentError(f"{name} is damaged: {literal(str(error)):.200}", code="bad_picture") from None


class Picture:
    """A file's bytes, which are decoded only when they are needed, or a copy of a Pillow image."""

    def __init__(self, name: str, content: "bytes | Image") -> None:
        self.name, self._content = name, content

    @property
    def held_bytes(self) -> int:
        return (
            len(self._content) if isinstance(self._content, bytes) else 4 * self._content.width * self._content.height
        )

    @cached_property
    def digest(self) -> bytes:
        content = self._content
        data = b"file " + content if isinstance(content, bytes) else f"{content.size}".encode() + content.tobytes()
        return hashlib.sha256(data).digest()

    @cached_property
    def size(self) -> tuple[int, int]:
        """Its upright width and height. Finding them refuses a damaged picture."""
        return self.decoded().size

    def decoded(self) -> "Image":
        if not isinstance(data := self._content, bytes):
            return data
        from PIL import Image

        Image.init()
        with _decoding(self.name, data):
            return _as_shown(self.name, Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN]))


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(
            literal(f"Cannot read the picture {str(path)[:300]!r}: {reason}"), code="bad_picture"
        ) from None
    if len(data) > MAX_BYTES:
        raise ArgumentError(
            f"The picture {literal(str(path))} is over the limit of {MAX_BYTES >> 20} MiB", code="bad_picture"
        )
    return data


def checked_file(path: Path) -> str:
    """Returns a file as a data URL, once it is known to be a sound picture."""
    import mimetypes

    Picture(f"The picture {literal(str(path))}", data := read_file(path)).decoded()
    return f"data:{mimetypes.guess_type(path)[0] or ''};base64,{base64.b64encode(data).decode()}"


def from_data_url(name: str, text: str) -> bytes:
    if not (header := _DATA_URL.match(text)):
        raise ArgumentError(
            f"{name} must be a data URL, such as data:image/png;base64,..., not {literal(repr(text[:60]))}. Tokenloom "
            "fetches no URL, and its server opens no path",
            code="bad_picture",
        )
    try:
        digits = "".join(unquote(text[header.end() :]).split()).rstrip("=")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ArgumentError(f"{name} is not valid base64", code="bad_picture") from None


def _source(part: Mapping[str, Any]) -> object:
    if isinstance(part.get("base64"), str):
        return f"data:;base64,{part['base64']}"
    source = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
    if isinstance(source, Mapping):  # OpenAI's, or the `datasets` library's
        return source.get("url") or source.get("bytes") or source.get("path")
    return source


def read_picture(name: str, part: Mapping[str, Any]) -> Picture:
    """Reads a message's part, in OpenAI's form or Transformers'. A string is never a path here: see `with_paths`."""
    if isinstance(source := _source(part), str):
        return Picture(name, from_data_url(name, source))
    if isinstance(source, os.PathLike):
        path = checks.path(name, source)
        return Picture(f"The picture {literal(str(path))}", read_file(path))
    if isinstance(source, bytes | bytearray | memoryview):
        return Picture(name, bytes(source))
    from PIL import Image

    if not isinstance(source, Image.Image) and not hasattr(source, "__array_interface__"):
        checks.refuse(name, source, "a data URL, a path, a file's bytes, a Pillow image or an array")
    try:
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
    except (TypeError, ValueError):
        checks.refuse(name, source, "an array of uint8, shaped [height, width] or [height, width, 3 or 4]")
    with _decoding(name):
        return Picture(name, _as_shown(name, image))


def named_path(part: object, folder: Path = Path()) -> Path | None:
    """Returns the file that a message's part names as its picture, if it does."""
    source = _source(part) if isinstance(part, Mapping) and part.get("type") in PART_TYPES else None
    if not isinstance(source, str) or not source or source[:5].lower() == "data:" or _REMOTE.match(source):
        return None
    path = source
    if source.startswith("file://"):
        path = unquote(source[7:])
        path = path[1:] if os.path.splitdrive(path[1:])[0].endswith(":") else path  # as in file:///C:/cat.png
    return folder / (os.path.expanduser(path) if path.isprintable() else path)


def with_paths(prompt: Any, folder: Path = Path(), read: Callable[[Path], object] = Path) -> Any:
    """Lets the messages of a caller on this machine name files, which it may `read`. The server never calls this."""

    def opened(message: object) -> object:
        if not isinstance(message, Mapping) or not isinstance(parts := message.get("content"), list | tuple):
            return message
        paths = [(part, named_path(part, folder)) for part in parts]
        return {
            **message,
            "content": [{"type": "image", "image": read(path)} if path else part for part, path in paths],
        }

    is_chat = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
    return list(map(opened, prompt)) if is_chat else prompt
