"""How a family says that a sound model is beyond it."""

import reprlib
from collections.abc import Collection, Mapping
from typing import NoReturn

from tokenloom.checkpoint.config import Config
from tokenloom.errors import CheckpointError


class NotNativeError(CheckpointError):
    """The model has no native description. With `backend` unset, the transformers back end is tried instead."""


def not_native(config: Config, name: str) -> NoReturn:
    value = reprlib.repr(config.get(name))
    raise NotNativeError(f"{config.path}: {name} is {value}, which is not implemented natively for this family")


def check_fields(config: Config, implemented: Mapping[str, tuple[object, ...]]) -> None:
    """Raises NotNativeError unless each field is absent or has one of its implemented values."""
    for name, values in implemented.items():
        if config.get(name) not in (None, *values):
            not_native(config, name)


def native_choice(config: Config, *names: str, among: Collection[str], default: str) -> str:
    name = next((name for name in names if config.get(name) is not None), names[0])
    if isinstance(config.get(name), str):
        check_fields(config, {name: tuple(among)})
    return config.choice(name, among=among, default=default)
