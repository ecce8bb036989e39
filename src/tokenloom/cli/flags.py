"""The flags that the commands share."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tokenloom.checkpoint.files import read_text
from tokenloom.errors import ArgumentError
from tokenloom.loading import load
from tokenloom.model import Model

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of flags as one parameter."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if hasattr(p.annotation, "__dataclass_fields__")}
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]])
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {name: group(**{f.name: values.pop(f.name) for f in fields(group)}) for name, group in groups.items()}
        command(**values, **built)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


@dataclass
class LoadFlags:
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or a safetensors file.")]
    weights_file: Annotated[str | None, Option(metavar="FILE", help="Weights to use with MODEL's config.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    precision: Annotated[str, Option(metavar="fast|exact", help="exact works in float32 throughout.")] = "fast"
    bits: Annotated[int | None, Option(metavar="2|3|4|8", help="Round the weights while loading.")] = None
    group_size: Annotated[int | None, Option(help="Weights that share a scale: 32 unless set, -1 for a row.")] = None
    threads: Annotated[int | None, Option(help="All the CPUs this process may use, unless set.")] = None
    device: Annotated[str, Option(metavar="cpu", help="Where the model runs.")] = "cpu"
    backend: Annotated[str | None, Option(metavar="native", help="What runs it.")] = None
    context_length: Annotated[int | None, Option(help="Most tokens in a prompt and its reply.")] = None
    cache_bytes: Annotated[int | None, Option(parser=_size, metavar="SIZE", help="The cache's limit, such as 2GB.")] = None
    chat_template: Annotated[str | None, Option(metavar="FILE|TEXT", help="A Jinja template to use instead.")] = None

    def load(self) -> Model:
        options = dict(vars(self))
        if self.chat_template and os.path.exists(self.chat_template):
            options["chat_template"] = read_text(Path(self.chat_template))
        elif self.chat_template and "{" not in self.chat_template:
            raise ArgumentError(f"--chat-template {self.chat_template} is neither a file nor a Jinja template")
        return load(options.pop("model"), **options)
