"""Turns a prompt's pictures into tokens, and into insets whose rows the tower computes when a step needs them."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from tokenloom.engine.insets import Inset
from tokenloom.errors import ArgumentError, CheckpointError, errors_within
from tokenloom.inputs.pictures import Picture
from tokenloom.text.codec import Codec
from tokenloom.text.long_text import past_the_window

if TYPE_CHECKING:
    from PIL.Image import Image

    from tokenloom.backends.cpu.tower import CpuTower
    from tokenloom.models.towers.reader import TowerReader

KEPT_BYTES = 128 * 2**20  # of recent tiles' rows, for when the text before a picture changes, and of their pixels


class OpenedTower(NamedTuple):
    reader: "TowerReader"
    identity: bytes  # of its files and settings
    load: Callable[[], "CpuTower"]


class Vision:
    """A model's tower. Its files are opened for the first picture, and its weights read for the first step with one."""

    def __init__(self, open_tower: Callable[[], OpenedTower]) -> None:
        self._open, self._lock = open_tower, threading.Lock()
        self._opened: OpenedTower | None = None
        # Only the thread that drives the engine touches these.
        self._tower: CpuTower | None = None
        self._kept: OrderedDict[tuple[str | None, bytes], Sequence[memoryview]] = OrderedDict()
        self._cut: OrderedDict[bytes, list[Image]] = (
            OrderedDict()
        )  # the tiles of pictures that jobs are partway through

    @property
    def opened(self) -> OpenedTower:
        with self._lock:
            self._opened = self._opened or self._open()
            return self._opened

    def close(self) -> None:
        self._opened = self._tower = None
        self._kept, self._cut = OrderedDict(), OrderedDict()

    def inset(self, picture: Picture, tile: int, span: range, columns: int) -> Inset:
        key = hashlib.sha256(self.opened.identity + picture.digest + str(tile).encode()).digest()
        compute, held = partial(self._rows, picture, tile, key), 0 if tile else picture.held_bytes
        return Inset(span, key, compute, columns * self.opened.reader.on_grid, held)

    def _rows(self, picture: Picture, tile: int, key: bytes, tenant: str | None) -> Sequence[memoryview]:
        rows = self._kept.pop((tenant, key), None) or self._compute(picture, tile)
        self._kept[tenant, key] = rows
        while sum(len(each) * len(each[0]) for each in self._kept.values()) > KEPT_BYTES:
            self._kept.popitem(last=False)
        return rows

    def _compute(self, picture: Picture, tile: int) -> Sequence[memoryview]:
        import numpy as np

        self._tower = self._tower or self.opened.load()
        tiles = self._cut.pop(picture.digest, None) or self.opened.reader.tiles(picture.decoded())
        if tile + 1 < len(tiles):
            self._cut[picture.digest] = tiles
        while sum(4 * each.width * each.height for cut in self._cut.values() for each in cut) > KEPT_BYTES:
            self._cut.popitem(last=False)
        return self._tower.encode(np.asarray(tiles[tile]))


class PromptPictures:
    """The pictures of one prompt, which is refused as soon as they alone pass `limit` tokens."""

    def __init__(self, vision: Vision, codec: Codec, limit: int | None) -> None:
        self._vision, self._reader, self._limit = vision, vision.opened.reader, limit
        self.marker, self._token = self._reader.marker, codec.token_to_id(self._reader.token)
        if self._token not in codec.control_tokens:
            raise CheckpointError(f"The tokenizer lacks the special token {self._reader.token}, which pictures need")
        self._tiles: list[tuple[Picture, int, tuple[int, int]]] = []
        self._tokens = 0

    def write(self, picture: Picture) -> str:
        size = picture.size
        with errors_within(f"{picture.name} cannot be used"):
            text, grids = self._reader.layout(*size)
        self._tiles += [(picture, index, grid) for index, grid in enumerate(grids)]
        self._tokens += sum(rows * columns for rows, columns in grids)
        if self._limit is not None and self._tokens > self._limit:
            raise past_the_window(f"at least {self._tokens}", self._limit)
        return text

    def insets(self, ids: Sequence[int]) -> list[Inset]:
        spans, at = [], 0
        for is_picture, run in groupby(ids, lambda id: id == self._token):
            span = range(at, at := at + len([*run]))
            spans += [span] * is_picture
        if [*map(len, spans)] != [rows * columns for _, _, (rows, columns) in self._tiles]:
            raise ArgumentError(f"A prompt with pictures cannot also spell their token, {self._reader.token}")
        tiles = zip(self._tiles, spans, strict=True)
        return [self._vision.inset(picture, index, span, columns) for (picture, index, (_, columns)), span in tiles]
