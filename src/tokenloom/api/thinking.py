"""Turns a request's wish for thinking into the variables that its model's chat template understands."""

import re
from functools import lru_cache
from typing import Any

from tokenloom.chat.template import ChatTemplate
from tokenloom.errors import ArgumentError
from tokenloom.text.codec import Codec

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_OTHER_SWITCH = re.compile(r"(?<![\w.])thinking is (not |un)?defined")  # DeepSeek's and Kimi's name for it


def thinking_variables(wish: bool | str | None, codec: Codec | None) -> dict[str, Any]:
    """Gives the `template_args` for thinking that is on, off, or at one of `EFFORTS`. None leaves it to the template.

    Without a `codec`, an effort is passed as it is.
    """
    if wish is None:
        return {}
    effort, source = "none" if wish is False else wish, codec and codec.template
    variables: dict[str, Any] = {"enable_thinking": effort != "none"}
    if source and _OTHER_SWITCH.search(source):
        variables["thinking"] = effort != "none"
    if isinstance(effort, str):
        if codec is None:
            variables |= {} if effort == "none" else {"reasoning_effort": effort}
        elif source and (level := _nearest_level(source, tuple(codec.special_tokens.items()), effort)):
            variables["reasoning_effort"] = level
    return variables


@lru_cache(128)
def _nearest_level(source: str, special_tokens: tuple[tuple[str, str], ...], effort: str) -> str | None:
    """Finds the level nearest to `effort` that a template takes. Of two as near, it is the higher.

    Some templates refuse a level, and others print whatever they are given to a model that knows only the usual three.
    So any other level must be spelled in the template.
    """
    if "reasoning_effort" not in source:
        return None
    wanted, template = EFFORTS.index(effort), ChatTemplate(source, dict(special_tokens))
    levels = sorted(EFFORTS[:0:-1], key=lambda level: abs(EFFORTS.index(level) - wanted))
    for level in ("none", "no_think", *levels) if effort == "none" else levels:
        if level in _USUAL_EFFORTS or re.search(f"['\"]{level}['\"]", source):
            variables = {"reasoning_effort": level, "enable_thinking": effort != "none", "add_generation_prompt": True}
            try:
                template.render([{"role": "user", "content": "Hi"}], variables)
            except ArgumentError:
                continue
            return level
    return None
