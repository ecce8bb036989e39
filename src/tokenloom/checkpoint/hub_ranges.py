"""Reads parts of a file on the hub, without downloading the rest."""

import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from tokenloom.checkpoint.gguf_file import MAX_HEADER_BYTES, GgufFile, ShortHeaderError, parse_gguf
from tokenloom.checkpoint.tensor import MappedFile

_FIRST_BYTES = 2**18  # all of a later part's header. A vocabulary takes up to 16 MB
_TIMEOUT = 30


class NoRangeError(Exception):
    """A part could not be had. Downloading the whole file may still work, or will say why not."""


class RemoteFile(MappedFile):
    """A file whose spans are fetched as they are asked for. Its path is only for messages."""

    def __init__(self, repository: str, commit: str, name: str) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self.path = Path(repository, name)
        try:
            found = get_hf_file_metadata(url := hf_hub_url(repository, name, revision=commit))
        except Exception as error:  # the client's failures share no base class
            raise NoRangeError from error
        self._url, self.size = found.location, found.size or 0
        if not self.size or urlsplit(self._url).scheme not in ("http", "https"):
            raise NoRangeError
        self._headers = build_hf_headers() if urlsplit(self._url)[:2] == urlsplit(url)[:2] else {}

    def span(self, name: str, start: int, end: int) -> memoryview:
        if not 0 < end - start <= MAX_HEADER_BYTES:
            raise NoRangeError
        try:
            request = urllib.request.Request(self._url, headers={"Range": f"bytes={start}-{end - 1}"})
            for header, value in self._headers.items():
                request.add_unredirected_header(header, value)  # the token is for the hub alone
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
                data = reply.read(end - start) if reply.status == 206 or not start else b""
        except Exception as error:  # OSError, ValueError or one of http.client's
            raise NoRangeError from error
        if len(data) != end - start:
            raise NoRangeError
        return memoryview(data)

    def release(self) -> None:
        pass


def read_header(repository: str, commit: str, name: str) -> GgufFile:
    file, start = RemoteFile(repository, commit, name), b""
    limit = min(file.size, MAX_HEADER_BYTES)
    while True:
        start += file.span(name, len(start), min(4 * len(start) or _FIRST_BYTES, limit))
        try:
            return parse_gguf(file, memoryview(start))
        except ShortHeaderError:
            if len(start) == limit:
                raise
