"""The flags that every command shares."""

import copy
import os
from typing import TYPE_CHECKING, Any

import click

from tokenloom.inputs.sizes import parse_bytes
from tokenloom.inputs.text_files import SAVE_AS_UTF8, check_encoding, read_user_text

if TYPE_CHECKING:
    from tokenloom.model import Model


def flag(name: str, type: Any, metavar: str | None, help: str, **more: Any) -> click.Option:
    """Makes a flag that takes a value, and is None unless given."""
    return click.Option([name], type=type, metavar=metavar, help=help, **more)


def switch(name: str, help: str) -> click.Option:
    return click.Option([name], is_flag=True, default=None, help=help)


def altered(option: click.Option, **changes: Any) -> click.Option:
    """Returns a copy of a shared flag, for one command."""
    vars(option := copy.copy(option)).update(changes)
    return option


def _size(text: str) -> int:
    if (size := parse_bytes(text)) is None:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    return size


def _pairs(text: str) -> dict[str, str]:
    """Parses KEY=VALUE,KEY=VALUE. A value on its own has the empty key."""
    pairs = [item.rpartition("=") for item in text.split(",")]
    found = {key.strip(): value.strip() for key, _, value in pairs}
    if len(found) < len(pairs):
        raise click.BadParameter(f"{text!r} names something twice")
    return found


def file_or_text(text: str) -> str:
    """Returns the contents of the file that `text` names, or else `text` if it can be JSON or a grammar."""
    if os.path.exists(text):
        content = read_user_text(text, "file", advice=SAVE_AS_UTF8)
        if text == "/dev/stdin" and os.path.isfile(text):  # use it up, as a pipe would be, or it would join the prompt
            os.lseek(0, 0, os.SEEK_END)
        return content
    if not {"{", ":"} & set(text):
        raise click.BadParameter(f"there is no file {text!r}")
    return text


def _template(text: str) -> str:
    if "{" not in text and not os.path.exists(text):
        raise click.BadParameter(f"{text!r} is neither a file nor a Jinja template")
    return file_or_text(text)


MODEL = click.Argument(["source"], metavar="MODEL")
JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
SYSTEM = flag("--system", str, "TEXT", "A system message.")
IMAGE = flag("--image", str, "FILE", "A picture for the model to read. It may be repeated.", multiple=True)
ENCODING = flag("--encoding", check_encoding, "NAME", "Of the input text, such as windows-1252. Default: Unicode.")
LOAD_FLAGS = [
    flag("--bits", int, "2|3|4|8", "Quantise while loading: smaller and faster, but less accurate."),
    flag("--group-size", int, "N", "Weights per scale, or -1 for a row. Default: 32."),
    flag("--precision", str, "fast|exact", "exact is float32 throughout. Default: fast."),
    flag("--threads", int, "N", "Default: one for each performance core."),
    flag("--context-length", int, "N", "Most tokens in prompt and reply. Default: the model's own."),
    flag("--cache-bytes", _size, "SIZE", "The KV cache's limit, such as 2GB."),
    flag("--cache-bits", int, "8|16|32", "The KV cache's width. Default: 16, or 32 if exact."),
    flag("--disk-cache", str, "FOLDER", "Keep prompts' KV cache there, for later runs."),
    flag("--disk-cache-bytes", _size, "SIZE", "That folder's limit. Default: 10GB."),
    flag("--chat-template", _template, "FILE|TEXT", "A Jinja template in place of the model's."),
    flag("--weights-file", str, "FILE", "Weights to use with MODEL's config and tokenizer."),
    flag("--adapter", str, "FOLDER|ID", "A LoRA adapter in PEFT's format."),
    flag("--draft-model", str, "MODEL", "A smaller model with the same tokenizer, for speculation."),
    flag("--revision", str, "NAME", "A branch, tag or commit on the hub."),
    flag("--device", str, "cpu|cuda:N|auto", "auto fills the GPUs, then the CPU. Default: cpu."),
    flag("--max-memory", _pairs, "DEVICE=SIZE,...", "Budgets, such as cuda:0=6GB,cpu=16GB."),
    flag("--device-map", _pairs, "LAYERS=DEVICE,...", "Such as 0-9=disk,10-19=cpu,cuda:0 (for the rest)."),
    flag("--backend", str, "native|torch|transformers", "Default: by the device and family."),
    switch("--ignore-own-code", "Treat a checkpoint that names its own class as its stock family."),
]


def given(flags: list[click.Option], values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of the `flags` that were given, by their Python names."""
    found = ((each, values[each.name or ""]) for each in flags)
    return {each.name: value for each, value in found if each.name and (value if each.multiple else value is not None)}


def load_from(values: dict[str, Any]) -> "Model":
    from tokenloom.loading.loader import load

    return load(values["source"], speculate=values.get("speculate") is not False, **given(LOAD_FLAGS, values))
