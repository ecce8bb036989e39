"""From a checkpoint's generation config, in Transformers' names, to the defaults of Tokenloom's options."""

import math
from typing import Any

from tokenloom.checkpoint.config import Config


def sampling_defaults(config: Config) -> dict[str, Any]:
    """Temperature, filters and penalties, unchecked. None means that the checkpoint is silent."""
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    stated = {name: config.get(name) for name in names}
    if config.get("do_sample") is False:
        stated["temperature"] = 0
    if stated["top_k"] == -1:
        stated["top_k"] = 0
    return stated


def rule_defaults(config: Config, vocab_size: int) -> dict[str, Any]:
    """What a reply may hold and where it ends, unchecked. A banned word that the model cannot write is left out."""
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


def token_biases(config: Config, vocab_size: int) -> dict[int, float]:
    """`suppress_tokens`, and the entries of `sequence_bias` that are one token long."""
    biases = {}
    entries = config.get("sequence_bias")
    for entry in entries if isinstance(entries, list) else ():
        match entry:
            case [[int(id)], int(bias) | float(bias)]:
                biases[id] = bias
    biases |= dict.fromkeys(config.token_ids("suppress_tokens"), -math.inf)
    return {id: bias for id, bias in biases.items() if 0 <= id < vocab_size}


def _limit(config: Config, name: str) -> int | None:
    """Programs write 0 or -1 for no limit."""
    return None if config.get(name) in (None, 0, -1) else config.count(name)


def _is_outside(word: object, vocab_size: int) -> bool:
    return isinstance(word, list) and any(isinstance(id, int) and not 0 <= id < vocab_size for id in word)
