"""Reads a checkpoint's files into a config and tensors with Transformers' names, whatever their format."""

from pathlib import Path

from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import CONFIG, PARAMS
from tokenloom.checkpoint.formats import find_files, read_transformers
from tokenloom.checkpoint.gguf_choice import has_gguf
from tokenloom.checkpoint.gguf_file import is_gguf
from tokenloom.checkpoint.layout import local_files
from tokenloom.models import GGUF_FAMILIES


def read_checkpoint(folder: Path, file: Path | None = None, choice: str | None = None) -> Checkpoint:
    """Reads the folder's model, or else the one in `file`, with the folder's config and tokenizer if it needs them."""
    kind, paths = find_files(folder, file, choice)
    if kind == "transformers":
        return read_transformers(folder, file, paths)
    if kind == "meta":
        from tokenloom.checkpoint.meta import read_meta

        return read_meta(Config.read(folder / PARAMS), paths)
    from tokenloom.checkpoint.gguf import read_gguf

    return read_gguf(paths[0], GGUF_FAMILIES)


def read_config(folder: Path, file: Path | None = None, choice: str | None = None) -> Config:
    in_gguf = is_gguf(file) if file else choice is not None or has_gguf(local_files(folder))
    if not in_gguf and (folder / CONFIG).exists():
        return Config.read(folder / CONFIG)
    return read_checkpoint(folder, file, choice).config
