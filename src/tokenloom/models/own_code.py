"""Checkpoints whose `auto_map` names a model class. Their code is never run."""

from collections.abc import Callable

from tokenloom.checkpoint.config import Config

_ROLES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def own_class(config: Config, is_known: Callable[[str], bool]) -> str | None:
    """Many checkpoints still carry the code of a model that transformers has since taken in.

    `is_known` gets the class's name in lower case.
    """
    code = next(filter(None, map(config.section("auto_map").get, _ROLES)), None)
    return str(code)[:200] if code and not is_known(str(code).rpartition(".")[2].lower()) else None
