"""Translates the keywords of Transformers' `generate` into Tokenloom's options."""

import math
import random
import reprlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.generation_config import token_biases
from tokenloom.compat._arrays import plain
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks

DEFAULT_NEW_TOKENS = 20

# The supported keywords, with Transformers' defaults. None turns a setting off.
SUPPORTED: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "min_new_tokens": None,
    "min_length": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "eos_token_id": None,
    "pad_token_id": None,
    "bos_token_id": None,
    "suppress_tokens": None,
    "sequence_bias": None,
    "bad_words_ids": None,
    "no_repeat_ngram_size": 0,
    "stop_strings": None,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "output_scores": False,
    "use_cache": True,  # the results are the same either way
}
FUNCTIONS = ("logits_processor", "stopping_criteria")

# The unsupported keywords, each with the value, besides None, that leaves it off.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "early_stopping": False,
    "length_penalty": 1,
    "diversity_penalty": 0,
    "penalty_alpha": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "max_time": None,
    "prefix_allowed_tokens_fn": None,
    "generation_config": None,
    "assistant_model": None,
    "inputs_embeds": None,
    "past_key_values": None,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "synced_gpus": False,
}

# The unsupported keywords that say what a reply must hold. The others choose among the replies that the model may give.
_RULES = ("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")
_FOR_BEAMS = ("num_beam_groups", "early_stopping", "length_penalty", "diversity_penalty")
_FOR_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")


def _turned_on(values: Mapping[str, Any]) -> list[str]:
    return [name for name, off in _UNSUPPORTED.items() if plain(values.get(name)) not in (None, off)]


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The generation settings that a checkpoint's config states."""
    return {name: config[name] for name in (*SUPPORTED, *_UNSUPPORTED) if config.get(name) is not None}


def merge(stored: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Lays a call's keywords over a model's generation config, and refuses or warns of unsupported ones."""
    if refused := [f"{name}={reprlib.repr(keywords[name])}" for name in _turned_on(keywords)]:
        raise ArgumentError(f"generate does not support {' or '.join(refused)}")
    checks.known_names([name for name in keywords if name not in _UNSUPPORTED], (*SUPPORTED, *FUNCTIONS))
    settings = {name: plain(keywords.get(name, stored.get(name))) for name in SUPPORTED}
    idle = (*keywords, *_FOR_BEAMS, *(() if settings["do_sample"] else _FOR_SAMPLING))
    for name in _turned_on(stored):
        if name in _RULES and name not in keywords:
            raise ArgumentError(f"The generation config sets {name}, which is not supported. Set it to None")
        if name not in idle:
            warnings.warn(f"The generation config sets {name}, which is not supported and is left off", stacklevel=4)
    return settings


def lengths(settings: Mapping[str, Any], width: int) -> dict[str, int]:
    """Works out `max_tokens` and `min_tokens` after a prompt `width` tokens wide."""
    if settings["max_new_tokens"] is not None:
        most = checks.integer("max_new_tokens", settings["max_new_tokens"], 0)
    elif settings["max_length"] is None:
        most = DEFAULT_NEW_TOKENS
    elif (most := checks.integer("max_length", settings["max_length"], 0) - width) <= 0:
        raise ArgumentError(
            f"The prompt has {width} tokens and max_length, which includes it, is {settings['max_length']}. Raise it"
        )
    if settings["min_new_tokens"] is not None:
        least = checks.integer("min_new_tokens", settings["min_new_tokens"], -1)
    else:
        least = checks.integer("min_length", settings["min_length"] or 0, -1) - width
    return {"max_tokens": most, "min_tokens": min(max(least, 0), most)}


def _sequence_bias(given: Any) -> dict[int, float]:
    biases = {}
    for entry in given.items() if isinstance(given, Mapping) else given if isinstance(given, list) else [given]:
        match entry:
            case [[int(id)], int(bias) | float(bias)]:
                biases[id] = bias
            case _:
                checks.refuse("sequence_bias", given, "a list such as [[[42], -1.5]], with one token in each entry")
    return biases


def sampling(settings: Mapping[str, Any], vocab_size: int, stored: Config) -> dict[str, Any]:
    """Translates the sampling settings. It sets every option that a checkpoint can, so that none applies twice."""
    options = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    options |= {"presence_penalty": 0, "frequency_penalty": 0}
    names = ["repetition_penalty"]
    if settings["do_sample"] is not None and checks.boolean("do_sample", settings["do_sample"]):
        options |= {"temperature": 1, "seed": draw_seed()}
        names += ["temperature", "top_k", "top_p", "min_p"]
    suppressed = settings["suppress_tokens"] or []
    if suppressed == stored.token_ids("suppress_tokens"):
        suppressed = [id for id in suppressed if 0 <= id < vocab_size]
    biases = dict.fromkeys(token_biases(stored, vocab_size), 0.0) | _sequence_bias(settings["sequence_bias"] or [])
    biases |= dict.fromkeys(checks.token_ids("suppress_tokens", suppressed, vocab_size), -math.inf)
    stops = settings["stop_strings"]
    if stops is not None and not isinstance(stops, str | list):
        checks.refuse("stop_strings", stops, "a string or a list of strings")
    return {
        **options,
        **{name: settings[name] for name in names if settings[name] is not None},
        "logit_bias": biases,
        "no_repeat_ngram_size": settings["no_repeat_ngram_size"] or 0,
        "bad_words_ids": settings["bad_words_ids"] or [],
        "stop": [] if stops is None else stops,
    }


def draw_seed() -> int:
    """Draws a seed that follows `torch.manual_seed` where PyTorch is in use, and otherwise `random.seed`."""
    torch = sys.modules.get("torch")
    return random.getrandbits(62) if torch is None else int(torch.randint(2**62, ()))
