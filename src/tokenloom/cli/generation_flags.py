"""The flags of the generation options, made from their declarations in `Options`."""

from typing import Any

import click

from tokenloom.cli.flags import file_or_text, switch
from tokenloom.errors import ArgumentError
from tokenloom.inputs.strict_json import json_or_none, parse_json
from tokenloom.options import WRITTEN_OPTIONS, Option


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_or_none(text, lenient=True), dict):
        raise click.BadParameter(f"{text[:80]!r} is not a JSON object")
    return value


def _biases(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[Any, Any]:
    biases: dict[Any, Any] = {}
    for text in texts:
        token, _, bias = text.partition("=")
        try:
            new: dict[Any, Any] = _json_object(text) if "{" in text else {int(token): float(bias)}
        except ValueError:
            raise click.BadParameter(f"{text[:80]!r} is not like 42=-1.5, or a JSON object") from None
        earlier = {str(key): value for key, value in biases.items()}
        if twice := [key for key, value in new.items() if earlier.get(str(key), value) != value]:
            raise click.BadParameter(f"the token {twice[0]} has two biases. Give one")
        biases |= new
    return biases


def _ids(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    try:
        return [int(part) for text in texts for part in text.split(",")]
    except ValueError:
        raise click.BadParameter("give token ids such as 2,17") from None


def _json(text: str) -> Any:
    try:
        return parse_json(text, "it", lenient=True)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from None


def _tool_choice(text: str) -> str | dict[str, str]:
    return text if text in ("auto", "none", "required") else {"name": text}


# Click's keywords for each `Option.syntax`. A bool has a --no- form, and a switch has none.
_SYNTAXES: dict[str, dict[str, Any]] = {
    "int": {"type": int, "metavar": "N"},
    "float": {"type": float, "metavar": "X"},
    "bool": {"is_flag": True, "default": None},
    "switch": {"is_flag": True, "default": None},
    "str": {"metavar": "TEXT"},
    "texts": {"metavar": "TEXT", "multiple": True},
    "document": {"type": file_or_text, "metavar": "FILE|TEXT"},
    "ids": {"metavar": "ID,...", "multiple": True, "callback": _ids},
    "biases": {"metavar": "ID=BIAS", "multiple": True, "callback": _biases},
    "json": {"type": _json, "metavar": "JSON"},
    "object": {"type": _json_object, "metavar": "JSON"},
    "schema": {"type": lambda text: _json_object(file_or_text(text)), "metavar": "FILE|JSON"},
    "schemas": {"type": lambda text: _json(file_or_text(text)), "metavar": "FILE|JSON"},
    "choice": {"type": _tool_choice, "metavar": "auto|none|required|NAME"},
}


def _flag(name: str, option: Option) -> click.Option:
    dashed = name.replace("_", "-")
    spelling = f"--{dashed}/--no-{dashed}" if option.syntax == "bool" else f"--{dashed}"
    keywords: dict[str, Any] = _SYNTAXES[option.syntax] | ({"metavar": option.metavar} if option.metavar else {})
    return click.Option([spelling], help=option.help, **keywords)


# Only the server loads named adapters.
GENERATION_FLAGS = [_flag(name, option) for name, option in WRITTEN_OPTIONS.items() if name != "adapter_name"]
SHOW_PROBABILITIES = switch("--show-probabilities", "Colour tokens by probability, and list the alternatives.")
