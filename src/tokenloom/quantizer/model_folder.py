"""The files that a model's folder holds."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.packings import SETTINGS_FILES
from tokenloom.errors import CheckpointError

_TEMPLATES = "additional_chat_templates"
SMALL_FILES = (
    *(names.GENERATION_CONFIG, names.TOKENIZER, names.TOKENIZER_CONFIG, names.SPECIAL_TOKENS, *names.OTHER_TOKENIZERS),
    *("chat_template.*", f"{_TEMPLATES}/*.jinja", "*processor_config.json", "LICENSE*", "NOTICE*"),
)
_BESIDE_WEIGHTS = (
    *(names.CONFIG, *SETTINGS_FILES, *SMALL_FILES, "model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *("README.md", ".gitattributes", ".DS_Store"),
)
_WEIGHTS = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin")


def _belongs(path: Path, name: str) -> bool:
    if path.is_dir():
        return name == _TEMPLATES
    return bool(_WEIGHTS.fullmatch(name)) or any(fnmatchcase(name, pattern) for pattern in _BESIDE_WEIGHTS)


def _has_model_type(folder: Path) -> bool:
    try:
        model_type = Config.read(folder / names.CONFIG).values.get("model_type")
    except CheckpointError:
        return False
    return isinstance(model_type, str) and bool(model_type)


def why_not_just_a_model(folder: Path) -> str | None:
    """Says why a folder must not be replaced, or returns None if it holds a model and nothing else of worth."""
    if not folder.is_dir():
        return "it is not a folder"
    paths = sorted([*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*")])
    for path in paths:
        if not _belongs(path, name := path.relative_to(folder).as_posix()):
            return f"it holds {name}"
    if not _has_model_type(folder):
        return f"it has no {names.CONFIG} with a model_type"
    return None if any(_WEIGHTS.fullmatch(path.name) for path in paths) else "it has no weights"
