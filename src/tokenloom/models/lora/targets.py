"""Finds the modules that an adapter's config selects, by PEFT's rules."""

import math
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

from tokenloom.checkpoint.config import Config

_USUAL = ("q_proj", "v_proj", "c_attn", "query_key_value")  # PEFT's choice, if the config makes none
_CPU_SECONDS = 2.0
_SECONDS_PER_MATCH = 5e-5  # on top of those, since `rank_pattern` may have a plain key for every module
_MAX_UNROLLED = 2**18  # characters


def matching(
    config: Config, field: str, patterns: Sequence[str], names: Collection[str], whole: bool = True
) -> dict[str, tuple[int, Any]]:
    """Returns, for each name that fits one of a field's patterns, the first such pattern's index and its match.

    The patterns share one time limit. It cannot interrupt compiling, which unrolls repeats. So those are counted
    first, and verbose mode, in which they could hide, is refused.
    """
    found: dict[str, tuple[int, Any]] = {}
    end = time.process_time() + _CPU_SECONDS + _SECONDS_PER_MATCH * len(patterns) * len(names)
    for index, pattern in enumerate(patterns):
        import regex  # slow to import, and most adapters have no patterns

        try:
            copies = math.prod(float(count or 1) + 1 for count in re.findall(r"\{(\d+)|\)\+", pattern))
            if len(pattern) * copies > _MAX_UNROLLED or re.search(r"\(\?[\w-]*x", pattern) or time.process_time() > end:
                raise TimeoutError
            match = regex.compile(pattern).fullmatch if whole else regex.compile(pattern).match
            for name in names:
                if name not in found and (each := match(name, timeout=max(end - time.process_time(), 0))):
                    found[name] = index, each
        except (regex.error, TimeoutError, RecursionError, MemoryError, ValueError):
            config.refuse(field, f"made of names, or of valid patterns that can be matched in {_CPU_SECONDS:g} seconds")
    return found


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
        return set(matching(config, field, [value], modules))
    return _ending(modules, names_in(config, field))


def by_parameter(config: Config, modules: Collection[str]) -> set[str]:
    """Returns the modules whose weight is in `target_parameters`."""
    weights = _ending([f"{module}.weight" for module in modules], names_in(config, "target_parameters"))
    return {name.removesuffix(".weight") for name in weights}


def _targeted(config: Config, modules: Collection[str]) -> set[str]:
    if (targets := config.get("target_modules")) is None:
        return _ending(modules, _USUAL)
    if isinstance(targets, str) and targets.lower() == "all-linear":
        return set(modules) - _ending(modules, ("lm_head", "embed_out"))
    return _named(config, "target_modules", modules)


def _in_other_layers(config: Config, modules: Collection[str]) -> set[str]:
    """Returns the modules outside `layers_to_transform`, which spares those named in full or by a pattern."""
    field, given = "layers_to_transform", config.get("layers_to_transform")
    if given in (None, []) or isinstance(config.get("target_modules"), str):
        return set()
    layers = config.numbers(field) if isinstance(given, list) else (config.count(field, low=0),)
    starts = [rf"(?:^|.*?\.){key}" for key in names_in(config, "layers_pattern")] or [r".*?\.[^.]*"]
    found = matching(config, "layers_pattern", [rf"{each}\.(?P<index>\d+)\." for each in starts], modules, whole=False)
    chosen = {module for module, (_, match) in found.items() if match["index"] and int(match["index"]) in layers}
    return set(modules) - set(names_in(config, "target_modules")) - chosen


def left_out(config: Config, modules: Collection[str]) -> dict[str, str]:
    """Returns the modules that PEFT would not adapt, each with the field that says so."""
    rest = set(modules) - by_parameter(config, modules)
    return {
        **dict.fromkeys(_in_other_layers(config, rest), "layers_to_transform"),
        **dict.fromkeys(rest - _targeted(config, rest), "target_modules"),
        **dict.fromkeys(_named(config, "exclude_modules", rest), "exclude_modules"),
    }
