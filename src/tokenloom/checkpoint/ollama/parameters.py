"""Turns a model's PARAMETER lines into a generation config."""

import warnings
from dataclasses import replace

from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.ollama.manifest import OllamaModel
from tokenloom.errors import TokenloomWarning

_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # with the values that are off
_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
}


def with_parameters(checkpoint: Checkpoint, model: OllamaModel) -> Checkpoint:
    """Lays the parameters over the file's own defaults.

    The others size Ollama's memory and threads, or are ones that Ollama ignores too, such as mirostat.
    """
    stored = model.parameters()
    if stored.get("typical_p") not in (None, 1):
        stored.refuse("typical_p", f"1: Tokenloom has no typical sampling. Create a copy of {model.name} that sets 1")
    values = {ours: stored.get(theirs) for theirs, ours in _NAMES.items() if stored.get(theirs) is not None}
    for name in ("temperature", "top_k", "max_new_tokens"):
        if isinstance(value := values.get(name), int | float) and value < 0:  # which means greedy, or no limit
            values[name] = 0
    if (window := stored.get("repeat_last_n")) == 0:
        values |= _PENALTIES
    elif window not in (None, -1) and any(values.get(name, off) != off for name, off in _PENALTIES.items()):
        _warn(f"{model.name} sets repeat_last_n, but Tokenloom's penalties count tokens from any distance")
    if stored.get("seed") not in (None, -1):
        _warn(f"{model.name} sets a seed, which Tokenloom takes only from a request. Give <opt:seed>")
    return replace(checkpoint, generation=Config(stored.path, {**checkpoint.generation.values, **values}))


def _warn(message: str) -> None:
    warnings.warn(TokenloomWarning(message), stacklevel=5)
