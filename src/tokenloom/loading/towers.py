"""Finds a model's vision tower, in its folder or in an mmproj file, and opens it when the first picture comes."""

import hashlib
import os
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom import _native
from tokenloom.backends.cpu.config import BackendConfig, KernelConfig
from tokenloom.backends.cpu.packing import Rounding
from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint import hub, hub_cache
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_choice import choose_projector
from tokenloom.checkpoint.layout import local_files
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.loading.sources import ResolvedSource, Source, is_local
from tokenloom.models.reading import read_checkpoint
from tokenloom.models.towers import KINDS, Kind
from tokenloom.pipeline.pictures import OpenedTower, Vision

if TYPE_CHECKING:
    from tokenloom.models.towers.reader import TowerFiles


class TowerSource:
    """Where the tower of a loaded model is. It holds none of the model's files open."""

    def __init__(self, source: Source, files: ResolvedSource, model_type: object) -> None:
        self._model_type, self._is_gguf = model_type, files.layout[0] == "gguf"
        self._folder, self._file, self._choice = (
            files.folder.absolute(),
            files.file and files.file.absolute(),
            files.choice,
        )
        on_hub = not (files.file or files.ollama or is_local(str(source)))
        self._repository = str(source).partition(":")[0] if on_hub else None
        self._ollama, self._name = files.ollama, files.layout[1][0].name

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in KINDS if self._model_type in (kind.text_types if self._is_gguf else kind.model_types)]

    def _listing(self, folder: Path) -> list[str]:
        return (self._repository and hub_cache.noted_listing(folder)) or local_files(folder)

    def needed(self) -> list[Path]:
        """Lists the tower's own files, which may still be on the hub. For a GGUF model, none means that it has none."""
        if not self._is_gguf:
            return [self._folder / name for name in names.PICTURE_CONFIGS if name in self._listing(self._folder)]
        if self._ollama:
            return [self._ollama.projector] if self._ollama.projector else []
        folder = self._file.parent if self._file else self._folder
        return [folder / name for name in choose_projector(self._listing(folder), self._name)]

    @property
    def exists(self) -> bool:
        return bool(self.kinds and (not self._is_gguf or self.needed()))

    def fetch(self) -> list[Path]:
        paths = self.needed()
        if self._repository:
            hub.fetch_missing(
                self._repository, self._folder, [path.relative_to(self._folder).as_posix() for path in paths]
            )
        return paths

    def read(self, text_width: int) -> "tuple[Kind, TowerFiles]":
        from tokenloom.models.towers.reader import TowerFiles

        if not self.exists:
            raise self._refusal()
        paths = self.fetch()
        if self._is_gguf:
            from tokenloom.checkpoint.mmproj import read_projector

            own = read_projector(paths[0])
            kind = next((kind for kind in self.kinds if kind.projector == own.kind), None)
            if not kind or own.text_width != text_width:
                raise CheckpointError(
                    f"{paths[0]} is a tower of the type {own.kind[:40]!r} for a width of {own.text_width}. This model "
                    f"needs {' or '.join(kind.projector for kind in self.kinds)}, for a width of {text_width}"
                )
            return kind, TowerFiles(own.vision, own.model, own.processor, own.weights, text_width, True)
        checkpoint, processor = read_checkpoint(self._folder, self._file, self._choice), _processor(self._folder, paths)
        config = checkpoint.config
        if config.get("vision_config") is None:
            raise self._refusal()
        return self.kinds[0], TowerFiles(
            config.section("vision_config"), config, processor, checkpoint.weights, text_width, False
        )

    def _refusal(self) -> ArgumentError:
        hint = "Pictures are read by SmolVLM, Gemma 3 and 4, Qwen3-VL and Qwen3.5"
        if self.kinds and self._ollama:
            hint = (
                "It has no mmproj file, and a tower inside Ollama's own file is not read. Use a GGUF file from the hub"
            )
        elif self.kinds and self._is_gguf:
            hint += ". A GGUF model needs its mmproj file beside it, named after it if other models are there too"
        return ArgumentError(f"This model reads no pictures. {hint}", code="no_pictures")


def _processor(folder: Path, paths: list[Path]) -> Config:
    """Transformers 5 nests the settings in the first file, and earlier versions keep them in the second."""
    for file in map(Config.read, paths):
        if file.get("image_processor") or file.path.name == names.PICTURE_CONFIGS[1]:
            own = file.section("image_processor") if file.get("image_processor") else file
            return Config(own.path, {name: value for name, value in own.values.items() if value is not None})
    raise CheckpointError(
        f"{folder} has no {names.PICTURE_CONFIGS[1]}, which says how pictures are scaled. Copy it from the model that "
        "this one was made from"
    )


def _open(source: TowerSource, text_width: int, depth: int, config: KernelConfig) -> OpenedTower:
    from PIL import __version__ as pillow

    from tokenloom.backends.cpu.tower import CpuTower
    from tokenloom.checkpoint.matrix import Matrix

    kind, files = source.read(text_width)
    reader = import_module(f"tokenloom.models.towers.{kind.module}").Reader(files)
    tower = reader.tower()
    if files.is_gguf:
        files.weights.finish()
    if len(tower.deep) >= depth:
        files.vision.refuse("deepstack_visual_indexes", f"fewer than the text model's {depth} layers")
    stored = files.weights.stored().values()
    opened = {file for each in stored for file in (each.files if isinstance(each, Matrix) else [each.file])}
    stamps = sorted({(os.path.realpath(file.path), file.stamp) for file in opened})
    identity = hashlib.sha256(repr((stamps, files.processor.values, pillow)).encode()).digest()
    return OpenedTower(reader, identity, partial(CpuTower, tower, reader.levels(), config))


def vision_for(source: TowerSource, text: BackendConfig) -> Vision:
    """Like the output head, the tower of a quantised model is rounded to 8 bits, unless the precision is exact."""
    rounding = Rounding(8, many_tokens=True) if text.quantised and not text.exact else None
    config = KernelConfig(text.runtime, text.exact, rounding, _native.MAX_SIZE, 32 if text.exact else 16)
    return Vision(partial(_open, source, text.model.width, len(text.model.layers), config))
