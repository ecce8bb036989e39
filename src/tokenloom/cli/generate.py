"""`tokenloom generate`."""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click

from tokenloom.cli.command import Command
from tokenloom.cli.flags import JSON, LOAD_FLAGS, MODEL, flag, given, load_from, switch
from tokenloom.cli.generation_flags import GENERATION_FLAGS, SHOW_PROBABILITIES
from tokenloom.cli.views import CANDIDATES, ProbabilityView, TextView, Thinking, View
from tokenloom.errors import ArgumentError
from tokenloom.results import Completion, Piece
from tokenloom.terminal import note, summary, write_json
from tokenloom.text_files import decode_user_text
from tokenloom.units import format_bytes

MAX_STDIN_BYTES = 64_000_000


def _read_prompt() -> str:
    """Standard input, without a byte-order mark, carriage returns or its last newline."""
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        note("Type the prompt, then press Ctrl-D on a new line.")
    data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise ArgumentError(f"The prompt on standard input is over the limit of {format_bytes(MAX_STDIN_BYTES)}")
    return decode_user_text(data, "The prompt on standard input").removesuffix("\n")


def _show(stream: Iterable[Piece], view: View) -> Completion:
    thinking = Thinking()
    try:
        for piece in stream:
            thinking.add(piece)
            view.add(piece.text, piece.tokens or ())
        completion = piece.completion
        assert completion is not None
        if completion.text or completion.tokens or not completion.tool_calls:
            view.finish()
        return completion
    finally:
        thinking.finish()


@click.command(
    cls=Command,
    params=[
        MODEL,
        click.Argument(["prompt"], required=False),
        switch("--raw", "Continue the text, without the chat template."),
        flag("--system", str, "TEXT", "A system message for the chat template."),
        SHOW_PROBABILITIES,
        JSON,
        *GENERATION_FLAGS,
        *LOAD_FLAGS,
    ],
)
def generate(
    prompt: str | None,
    raw: bool | None,
    system: str | None,
    show_probabilities: bool | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Stream a reply to PROMPT, or to standard input.

    \b
    tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --bits 8
    """
    from tokenloom.model import interactive_defaults
    from tokenloom.options import Prompt
    from tokenloom.sources import is_local

    options = given(GENERATION_FLAGS, values)
    if prompt is None and " " in (source := values["source"]) and not is_local(source):
        raise ArgumentError(f"There is no model {source!r:.80}. Name the model first, and then the prompt")
    text = _read_prompt() if prompt is None else prompt
    if not text:
        raise ArgumentError("The prompt is empty. Give it after the model, or on standard input")
    with load_from(values) as model:
        request: Prompt = text
        if model.info.has_chat_template and not raw:
            opening = [] if system is None else [{"role": "system", "content": system}]
            request = [*opening, {"role": "user", "content": text}]
        elif system is not None or values["template_args"] or values["chat_template"]:
            reason = "--raw leaves it out" if raw else "this model has none"
            raise ArgumentError(f"--system, --template-args and --chat-template need the chat template, and {reason}")
        options = interactive_defaults(model) | ({"logprobs": CANDIDATES} if show_probabilities else {}) | options

        if as_json:
            write_json(asdict(model.generate(request, **options)))
            return
        with model.stream(request, **options) as stream:
            completion = _show(stream, ProbabilityView() if show_probabilities else TextView())
    for call in completion.tool_calls:
        write_json(asdict(call))
    note(f"{summary(completion)}, finished by {completion.finish_reason}, seed {completion.seed}")
