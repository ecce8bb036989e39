"""Reads the sampling fields of any API, in our spellings and in other servers'. The pipeline checks their values."""

import math
import re
from typing import Any

from tokenloom.api.fields import Fields, a_list, anything
from tokenloom.inputs import checks
from tokenloom.inputs.strict_json import parse_json
from tokenloom.options import HTTP_OPTIONS

SPELLINGS = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_new_tokens",),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "stop": ("stop_sequences", "stop_sequence", "stopping_strings"),
    "stop_ids": ("stop_token_ids",),
    "json_schema": ("guided_json",),
    "regex": ("guided_regex",),
    "grammar": ("guided_grammar", "ebnf"),
    "thinking_budget": (
        "thinking_token_budget",
        "thinking_budget_tokens",
        "reasoning_budget_tokens",
        "reasoning_budget",
    ),
}
# What other servers do and this one cannot, with the values that turn each off.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "dynamic_temperature", "smoothing_factor"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "top_a", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("typical_p", "typical", "tfs_z", "tfs", "min_keep"), (1, 0)),
    **dict.fromkeys(("top_n_sigma", "nsigma", "penalty_alpha"), (0, -1)),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim", "grammar_lazy"), (False,)),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "banned_strings", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("truncate_prompt_tokens", "adaptive_target"), (-1,)),
    **dict.fromkeys(("prompt_logprobs", "repetition_detection", "structural_tag", "lora_path"), ()),
}
_HINTS = (
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay", "length_penalty"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "early_stopping"),
    *("samplers", "penalize_nl", "penalize_newline", "cache_prompt", "n_keep", "id_slot", "timings_per_token"),
    *("t_max_prompt_ms", "t_max_predict_ms", "guided_decoding_backend", "spaces_between_special_tokens"),
)
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_USUAL_WINDOW = 64
_CONSTRAINTS = ("json_schema", "regex", "grammar")


def count_or_none(name: str, value: object) -> int | None:
    """Checks a limit on tokens. llama.cpp and Ollama spell "no limit" as -1, and "until the window is full" as -2."""
    return None if type(value) is int and value in (-1, -2) else checks.integer(name, value, 0)


def _stops(name: str, value: object) -> object:
    listed = [value] if isinstance(value, str) else value
    return [each for each in listed if each != ""] if isinstance(listed, list) else value


def _biases(name: str, value: object) -> object:
    """Takes llama.cpp's forms too: a list of pairs, and false for a token that is never to come."""
    if isinstance(value, list):
        if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int | str) for pair in value):
            checks.refuse(name, value, "an object, or a list of pairs of a token id and a number")
        value = dict(value)
    if not isinstance(value, dict):
        return value
    return {token: -math.inf if bias is False else bias for token, bias in value.items()}


def _schema(name: str, value: object) -> object:
    return parse_json(value, name) if isinstance(value, str) else value


def _unless_empty(name: str, value: object) -> object:
    return None if value == "" else value


def _one_of(name: str, value: object) -> str:
    """Gives the regex for a list of choices."""
    choices = [checks.text(f"a choice in {name}", each) for each in a_list(name, value)]
    if not choices:
        checks.refuse(name, value, "a list of one or more strings")
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", each) for each in choices)


_READERS = {
    "max_tokens": count_or_none,
    "thinking_budget": count_or_none,
    "top_k": lambda name, value: 0 if value == -1 else value,
    "seed": lambda name, value: None if value == -1 else value,
    "stop": _stops,
    "logit_bias": _biases,
    "json_schema": _schema,
    "grammar": _unless_empty,
    "suffix": _unless_empty,
}


def read_sampling(fields: Fields) -> dict[str, Any]:
    """Gives the options that `fields` sets, `max_tokens` among them. Refuses a sampler that we lack, if it is on."""
    options = {}
    for name in ("max_tokens", *HTTP_OPTIONS):
        if (value := fields.any_of((name, *SPELLINGS.get(name, ())), _READERS.get(name, anything))) is not None:
            options[name] = value
    for name, neutral in NEUTRAL.items():
        fields.unsupported(name, *neutral)
    fields.labels(*_HINTS)
    if fields.get("do_sample", checks.boolean) is False:
        options["temperature"] = 0
    _read_structured_outputs(fields, options)
    return options | _read_penalty_window(fields, options)


def constrain(options: dict[str, Any], option: str, value: object, fields: Fields, name: str) -> None:
    """Sets the option that constrains the reply, unless `value` is None. It came from `name` in `fields`."""
    if value is not None:
        if others := [each for each in _CONSTRAINTS if each in options]:
            fields.refuse(name, f"and {others[0]} both constrain the reply. Send one")
        options[option] = value


def _read_structured_outputs(fields: Fields, options: dict[str, Any]) -> None:
    """Reads vLLM's other ways to give a constraint."""
    constrain(options, "regex", fields.get("guided_choice", _one_of), fields, "guided_choice")
    given = fields.inner("structured_outputs")
    constrain(options, "json_schema", given.get("json", _schema), given, "json")
    constrain(options, "json_schema", {"type": "object"} if given.flag("json_object") else None, given, "json_object")
    constrain(options, "regex", given.get("regex"), given, "regex")
    constrain(options, "regex", given.get("choice", _one_of), given, "choice")
    constrain(options, "grammar", given.get("grammar"), given, "grammar")
    given.unsupported("structural_tag")


def _read_penalty_window(fields: Fields, options: dict[str, Any]) -> dict[str, Any]:
    """Reads how far back penalties look. Ours see the whole text, and 0 turns them off.

    llama.cpp's and Ollama's own window passes: their clients send it unasked, and it says no more than leaving it out.
    """
    window = fields.get("repeat_last_n", checks.integer, -1)
    if any(options.get(name, off) != off for name, off in _NO_PENALTIES.items()):
        fields.unsupported("repeat_last_n", -1, 0, _USUAL_WINDOW, why="penalties look at the whole text")
    return _NO_PENALTIES if window == 0 else {}
