"""`tokenloom generate`."""

from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from tokenloom.cli.command import command
from tokenloom.cli.flags import ENCODING, IMAGE, JSON, LOAD_FLAGS, MODEL, SYSTEM, given, load_from, switch
from tokenloom.cli.generation_flags import GENERATION_FLAGS, SHOW_PROBABILITIES
from tokenloom.cli.piped import read_document, read_prompt
from tokenloom.cli.views import CANDIDATES, ProbabilityView, ReasoningView, TextView, describe_speed
from tokenloom.errors import ArgumentError, GenerationError
from tokenloom.inputs import checks
from tokenloom.options import Prompt
from tokenloom.system.terminal import note, write_json

if TYPE_CHECKING:
    from tokenloom.results import Completion, Piece


def _show(stream: Iterable["Piece"], view: TextView) -> "Completion":
    with closing(ReasoningView()) as reasoning:
        for piece in stream:
            reasoning.add(piece)
            view.add(piece.text, piece.tokens or ())
        completion = piece.completion
        assert completion is not None
        if completion.text or completion.tokens or not completion.tool_calls:
            view.finish()
    return completion


@command(
    MODEL,
    click.Argument(["prompt"], required=False),
    switch("--raw", "Continue the text, without the chat template."),
    SYSTEM,
    IMAGE,
    ENCODING,
    SHOW_PROBABILITIES,
    JSON,
    *GENERATION_FLAGS,
    *LOAD_FLAGS,
)
def generate(prompt: str | None, raw: bool | None, system: str | None, as_json: bool, **values: Any) -> None:
    """Stream a reply to PROMPT, to standard input, or to both.

    \b
    tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --bits 8
    cat warranty.md | tokenloom generate MODEL "How long is the warranty?"
    """
    from tokenloom.inputs.pictures import checked_file
    from tokenloom.loading.sources import is_local
    from tokenloom.model import pipeline_of
    from tokenloom.pipeline.cuts import describe_cut, is_broken_off

    options, encoding = given(GENERATION_FLAGS, values), values["encoding"]
    if prompt is None and " " in (source := values["source"]) and not is_local(source):
        raise ArgumentError(f"There is no model {source!r:.80}. Name the model first, and then the prompt")
    parts = [read_prompt(encoding)] if prompt is None else [read_document(encoding), prompt]
    text = "\n\n".join(filter(None, parts))
    if prompt is not None and parts[0]:  # the caller did not write this text, so it must not spell control tokens
        options.setdefault("parse_special_tokens", False)
    if not text:
        raise ArgumentError("The prompt is empty. Give it after the model, or on standard input")
    pictures = [{"type": "image", "image": checked_file(checks.path("image", name))} for name in values["image"]]
    with load_from(values) as model:
        pipeline_of(model).abilities.check_generates()
        request: Prompt = text
        if model.info.has_chat_template and not raw:
            opening = [] if system is None else [{"role": "system", "content": system}]
            content: Any = [*pictures, {"type": "text", "text": text}] if pictures else text
            request = [*opening, {"role": "user", "content": content}]
        elif system is not None or pictures or values["template_args"] or values["chat_template"]:
            reason = "--raw leaves it out" if raw else "this model has none"
            raise ArgumentError(
                f"--system, --image, --template-args and --chat-template need the chat template, and {reason}"
            )
        options = pipeline_of(model).options.interactive_defaults | options
        if show_probabilities := values["show_probabilities"]:
            options.setdefault("logprobs", CANDIDATES)
        if as_json:
            write_json(model.generate(request, **options))
            return
        with model.stream(request, **options) as stream:
            completion = _show(stream, ProbabilityView() if show_probabilities else TextView())
    for call in completion.tool_calls:
        write_json(call)
    note(f"{describe_speed(completion)}, finished by {completion.finish_reason}, seed {completion.seed}")
    if is_broken_off(completion, options):
        raise GenerationError(f"The reply was cut before it was complete: {describe_cut(completion, model.info)}")
    if completion.cut_by and not (completion.cut_by == "max_tokens" and values["max_tokens"] is not None):
        note(f"The reply was cut short: {describe_cut(completion, model.info)}.")
