"""Which modules an adapter's config names, by PEFT's rules. No pattern in it can run for ever."""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Sequence

from tokenloom.checkpoint.config import Config

_USUAL = ("q_proj", "v_proj", "c_attn", "query_key_value")  # PEFT's choice, if the config makes none
_CPU_SECONDS = 2.0
_MATCHER = """
import json, re, signal, sys
pattern, names, seconds = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
print(json.dumps([name for name in names if re.fullmatch(pattern, name)]))
"""


def simple_pattern(config: Config, field: str, key: str, form: str) -> re.Pattern[str]:
    """`key` is a regular expression, which goes into `form`."""
    try:
        if len(re.findall(r"[*+?{(]", key)) <= 3 and not re.search(r"\)[*+{]", key):
            return re.compile(form.format(key))
    except (re.error, OverflowError):
        pass
    config.refuse(field, "made of module names, or of patterns with at most three groups and repeats, not nested")


def _matching(config: Config, field: str, modules: Collection[str]) -> set[str]:
    """Trainers write patterns here that are far from simple, so they run in a process with a time limit."""
    task = json.dumps([config.get(field), list(modules), _CPU_SECONDS])
    try:
        command = [sys.executable, "-I", "-S", "-c", _MATCHER]
        done = subprocess.run(command, input=task, capture_output=True, text=True, check=True, timeout=60)
        return set(json.loads(done.stdout))
    except (OSError, ValueError, subprocess.SubprocessError):
        config.refuse(field, f"a list of names, or a valid pattern that can be matched in {_CPU_SECONDS:g} seconds")


def names_in(config: Config, field: str) -> list[str]:
    value = config.get(field) or []
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        config.refuse(field, "a list of names")
    return names


def _ending(modules: Collection[str], names: Sequence[str]) -> set[str]:
    ends = tuple(f".{name}" for name in names)
    return {module for module in modules if f".{module}".endswith(ends)}


def _named(config: Config, field: str, modules: Collection[str]) -> set[str]:
    if isinstance(value := config.get(field), str) and value:
        return _matching(config, field, modules)
    return _ending(modules, names_in(config, field))


def by_parameter(config: Config, modules: Collection[str]) -> set[str]:
    """Those whose weight is in `target_parameters`."""
    weights = _ending([f"{module}.weight" for module in modules], names_in(config, "target_parameters"))
    return {name.removesuffix(".weight") for name in weights}


def _targeted(config: Config, modules: Collection[str]) -> set[str]:
    if (targets := config.get("target_modules")) is None:
        return _ending(modules, _USUAL)
    if isinstance(targets, str) and targets.lower() == "all-linear":
        return set(modules) - _ending(modules, ("lm_head", "embed_out"))
    return _named(config, "target_modules", modules)


def _in_other_layers(config: Config, modules: Collection[str]) -> set[str]:
    """A module that is named in full, or by a pattern, is adapted whatever its layer."""
    field, given = "layers_to_transform", config.get("layers_to_transform")
    if given in (None, []) or isinstance(config.get("target_modules"), str):
        return set()
    layers = config.numbers(field) if isinstance(given, list) else (config.count(field, low=0),)
    form, keys = r"(?:^|.*?\.){}\.(?P<index>\d+)\.", names_in(config, "layers_pattern")
    patterns = [simple_pattern(config, "layers_pattern", key, form) for key in keys]
    patterns = patterns or [re.compile(r".*?\.[^.]*\.(?P<index>\d+)\.")]

    def is_chosen(module: str) -> bool:
        index = next((match["index"] for pattern in patterns if (match := pattern.match(module))), None)
        return index is not None and int(index) in layers

    return {module for module in set(modules) - set(names_in(config, "target_modules")) if not is_chosen(module)}


def left_out(config: Config, modules: Collection[str]) -> dict[str, str]:
    """Those that PEFT would not adapt, each with the field that says so."""
    rest = set(modules) - by_parameter(config, modules)
    return {
        **dict.fromkeys(_in_other_layers(config, rest), "layers_to_transform"),
        **dict.fromkeys(rest - _targeted(config, rest), "target_modules"),
        **dict.fromkeys(_named(config, "exclude_modules", rest), "exclude_modules"),
    }
