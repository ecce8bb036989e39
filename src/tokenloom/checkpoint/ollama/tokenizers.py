"""Mends the tokenizer in a GGUF file that Ollama's converter wrote. Ollama's own code knew what it leaves out."""

import math
from typing import Any

from tokenloom.checkpoint.config import Config

_KEY = "tokenizer.ggml."
_NORMAL, _USER_DEFINED = 1, 4
# The converter knows few pre-tokenizers, and writes "default" for the rest. These architectures have only one.
_PRETOKENIZERS = {
    **dict.fromkeys(("gptoss", "gpt-oss"), "gpt-4o"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    **dict.fromkeys(("mistral3", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), "tekken"),
}


def is_ollamas(metadata: Config) -> bool:
    """Whether Ollama's converter wrote the file. llama.cpp's gives it a type or a name: "." as a folder has no name."""
    is_labelled = metadata.get("general.name") is not None or metadata.get("general.type") is not None
    return not is_labelled and metadata.get("general.file_type") is not None


def _user_defined(metadata: Config) -> dict[str, Any]:
    """Finds SentencePiece's user-defined pieces, such as Gemma's tags and runs of spaces, which are stored as normal.

    They are matched whole, and their score is +0. That of the first merged piece is -0.
    """
    lists = [metadata.get(_KEY + name) for name in ("tokens", "scores", "token_type")]
    if not all(isinstance(each, list) and len(each) == len(lists[0]) for each in lists) or not any(lists[1]):
        return {}
    tokens, scores, kinds = map(list, lists)
    for id in (id for id, score in enumerate(scores) if score == 0 and math.copysign(1, score) > 0):
        if kinds[id] == _NORMAL and isinstance(tokens[id], str):
            tokens[id], kinds[id] = tokens[id].replace("\u2581", " "), _USER_DEFINED
    return {"tokens": tokens, "token_type": kinds}


def with_usual_tokenizer(metadata: Config) -> Config:
    architecture, changes = str(metadata.get("general.architecture")), {}
    model, pre = metadata.get(_KEY + "model"), metadata.get(_KEY + "pre")
    if model == "llama" and pre == "gemma4":
        changes = {"model": "gemma4"}
    elif model == "llama" and is_ollamas(metadata):
        changes = _user_defined(metadata)
    elif pre in (None, "", "default") and architecture in _PRETOKENIZERS and is_ollamas(metadata):
        changes = {"pre": _PRETOKENIZERS[architecture]}
    defaults = {_KEY + "add_space_prefix": False} if architecture.startswith("gemma") else {}
    return Config(metadata.path, {**defaults, **metadata.values, **{_KEY + key: new for key, new in changes.items()}})
