"""Reads the defaults of Tokenloom's options from a checkpoint's generation config."""

import math
from typing import Any

from tokenloom.checkpoint.config import Config


def sampling_defaults(config: Config) -> dict[str, Any]:
    """Reads the temperature, filters and penalties, unchecked. None means that the checkpoint is silent."""
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    stated = {name: config.get(name) for name in names}
    if config.get("do_sample") is False:
        stated["temperature"] = 0
    if stated["top_k"] == -1:
        stated["top_k"] = 0
    return stated


def rule_defaults(config: Config, vocab_size: int) -> dict[str, Any]:
    """Reads the limits, bans and stops, unchecked. A banned word that the model cannot write is left out."""
    words = config.get("bad_words_ids")
    if isinstance(words, list):
        words = [word for word in words if word != [] and not _is_outside(word, vocab_size)]
    return {
        "max_tokens": _limit(config, "max_new_tokens"),
        "min_tokens": _limit(config, "min_new_tokens"),
        "no_repeat_ngram_size": _limit(config, "no_repeat_ngram_size"),
        "bad_words_ids": words,
        "stop": config.get("stop_strings"),
    }


def one_token_bias(entry: object) -> tuple[int, float] | None:
    """Reads an entry of `sequence_bias`, if it is for a single token."""
    match entry:
        case [[int(id)], int(bias) | float(bias)]:
            return id, bias
    return None


def token_biases(config: Config, vocab_size: int) -> dict[int, float]:
    """Reads `suppress_tokens`, and the entries of `sequence_bias` that are one token long."""
    entries = config.get("sequence_bias")
    biases = dict(filter(None, map(one_token_bias, entries if isinstance(entries, list) else ())))
    biases |= dict.fromkeys(config.token_ids("suppress_tokens"), -math.inf)
    return {id: bias for id, bias in biases.items() if 0 <= id < vocab_size}


def _limit(config: Config, name: str) -> int | None:
    """Reads a limit, for which programs write 0 or -1 when there is none."""
    return None if config.get(name) in (None, 0, -1) else config.count(name)


def _is_outside(word: object, vocab_size: int) -> bool:
    return isinstance(word, list) and any(isinstance(id, int) and not 0 <= id < vocab_size for id in word)
