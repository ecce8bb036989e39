"""The flags that every command shares."""

import os
from typing import TYPE_CHECKING, Any

import click

from tokenloom.inputs.sizes import parse_bytes
from tokenloom.inputs.text_files import SAVE_AS_UTF8, check_encoding, read_user_text

if TYPE_CHECKING:
    from tokenloom.model import Model


def flag(name: str, type: Any, metavar: str | None, help: str, **more: Any) -> click.Option:
    """An option that is None unless given."""
    return click.Option([name], type=type, metavar=metavar, help=help, **more)


def switch(name: str, help: str) -> click.Option:
    return click.Option([name], is_flag=True, default=None, help=help)


def _size(text: str) -> int:
    if (size := parse_bytes(text)) is None:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    return size


def _pairs(text: str) -> dict[str, str]:
    """From KEY=VALUE,KEY=VALUE. A value on its own has the empty key."""
    pairs = [item.rpartition("=") for item in text.split(",")]
    found = {key.strip(): value.strip() for key, _, value in pairs}
    if len(found) < len(pairs):
        raise click.BadParameter(f"{text!r} names something twice")
    return found


def file_or_text(text: str) -> str:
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


def encoding_flag(of: str) -> click.Option:
    """`of` names the text that the command reads."""
    return flag(
        "--encoding", check_encoding, "NAME", f"The encoding of {of}, such as windows-1252. Unicode unless set."
    )


MODEL = click.Argument(["source"], metavar="MODEL")
JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
LOAD_FLAGS = [
    flag("--bits", int, "2|3|4|8", "Round float weights while loading: smaller and faster, but less accurate."),
    flag("--group-size", int, "N", "Weights that share a scale: 32 unless set, -1 for a whole row."),
    flag("--precision", str, "fast|exact", "fast unless set. exact works in float32 throughout."),
    flag("--threads", int, "N", "Every CPU that this process may use, unless set."),
    flag("--context-length", int, "N", "Most tokens in a prompt and its reply. The model's own unless set."),
    flag("--cache-bytes", _size, "SIZE", "The most that the cache of keys and values may grow to, such as 2GB."),
    flag("--cache-bits", int, "8|16|32", "The width of cached keys and values: 16 unless set, or 32 if exact."),
    flag("--chat-template", _template, "FILE|TEXT", "A Jinja template in place of the model's."),
    flag("--weights-file", str, "FILE", "Weights to use with MODEL's config and tokenizer."),
    flag("--adapter", str, "FOLDER|ID", "A LoRA adapter in PEFT's format, to apply to MODEL."),
    flag("--draft-model", str, "MODEL", "A smaller model with the same tokenizer, to guess ahead. Same output."),
    flag("--revision", str, "NAME", "A branch, tag or commit on the hub."),
    flag("--device", str, "cpu|cuda:N|auto", "cpu unless set. auto fills the GPUs, and the CPU takes the rest."),
    flag("--max-memory", _pairs, "DEVICE=SIZE,...", "Budgets, such as cuda:0=6GB,cpu=16GB."),
    flag(
        "--device-map", _pairs, "LAYERS=DEVICE,...", "Such as 0-9=disk,10-19=cpu,cuda:0. A lone device takes the rest."
    ),
    flag("--backend", str, "native|torch|transformers", "What runs it. Chosen from the device and family unless set."),
    switch("--ignore-own-code", "Run a checkpoint that names its own class as its stock family."),
]


def given(flags: list[click.Option], values: dict[str, Any]) -> dict[str, Any]:
    """Those of `flags` that were set, by their Python names. One that can be repeated is empty when it is not."""
    found = ((each, values[each.name or ""]) for each in flags)
    return {each.name: value for each, value in found if each.name and (value if each.multiple else value is not None)}


def load_from(values: dict[str, Any]) -> "Model":
    from tokenloom.loading.loader import load

    return load(values["source"], **given(LOAD_FLAGS, values))
