"""`tokenloom chat`."""

import copy
from typing import Any

import click

from tokenloom.cli.command import Command
from tokenloom.cli.flags import JSON, LOAD_FLAGS, MODEL, encoding_flag, flag, given, load_from
from tokenloom.cli.generation_flags import GENERATION_FLAGS, SHOW_PROBABILITIES


def _unlisted_if_for_tools(option: click.Option) -> click.Option:
    """A chat cannot run tools. It still takes their flags, so as to say so."""
    if "tool" in option.opts[0]:
        option = copy.copy(option)
        option.hidden = True
    return option


@click.command(
    cls=Command,
    params=[
        MODEL,
        flag("--system", str, "TEXT", "A system message."),
        encoding_flag("piped input"),
        SHOW_PROBABILITIES,
        JSON,
        *map(_unlisted_if_for_tools, GENERATION_FLAGS),
        *LOAD_FLAGS,
    ],
)
def chat(system: str | None, encoding: str | None, as_json: bool, **values: Any) -> int:
    """Talk to a model. In the chat, /help lists the commands.

    \b
    tokenloom chat HuggingFaceTB/SmolLM2-135M-Instruct --bits 8
    """
    from tokenloom.cli.chat.loop import run
    from tokenloom.cli.chat.session import Session

    with load_from(values) as model:
        options = given([*GENERATION_FLAGS, SHOW_PROBABILITIES], values)
        return run(Session(model, values["source"], system or None, options, as_json), encoding)
