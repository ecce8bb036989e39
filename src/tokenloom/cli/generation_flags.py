"""The generation options, spelled with dashes."""

from typing import Any

import click

from tokenloom.cli.flags import file_or_text, flag, switch
from tokenloom.errors import ArgumentError
from tokenloom.inputs.strict_json import json_or_none, parse_json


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


SHOW_PROBABILITIES = switch(
    "--show-probabilities", "Colour tokens by probability, and list the likeliest before and after the sampler."
)


def _json(text: str) -> Any:
    try:
        return parse_json(text, "it", lenient=True)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from None


def _tool_choice(text: str) -> str | dict[str, str]:
    return text if text in ("auto", "none", "required") else {"name": text}


GENERATION_FLAGS = [
    flag("--max-tokens", int, "N", "Most new tokens. Unset: the model's own, or until the window is full."),
    flag("--min-tokens", int, "N", "Do not stop before this many."),
    flag("--temperature", float, "X", "Higher is more random, and 0 is greedy. Unset: the model's own, or 0.8."),
    flag("--top-k", int, "N", "Keep the N likeliest. 0 is off. Unset: the model's own, or 40."),
    flag(
        "--top-p", float, "X", "Keep the likeliest, up to this probability. 1 is off. Unset: the model's own, or 0.95."
    ),
    flag("--min-p", float, "X", "Drop tokens below this share of the likeliest."),
    flag("--repetition-penalty", float, "X", "Above 1 discourages tokens already seen."),
    flag("--presence-penalty", float, "X", "Taken once from a generated token's logit."),
    flag("--frequency-penalty", float, "X", "Taken for each time that it was generated."),
    flag("--logit-bias", str, "ID=BIAS", "Added to a logit. Repeatable.", multiple=True, callback=_biases),
    flag("--no-repeat-ngram-size", int, "N", "No run of N tokens comes twice. 0 is off. Unset: the model's own."),
    flag(
        "--bad-words-ids",
        _json,
        "JSON",
        "Runs of tokens never to write, such as [[5], [6, 7]]. Unset: the model's own.",
    ),
    flag("--seed", int, "N", "The same seed gives the same reply."),
    flag("--stop", str, "TEXT", "Stop before this text. Repeatable. In Bash, a newline is $'\\n'.", multiple=True),
    flag("--stop-ids", str, "ID,...", "Stop at these tokens.", multiple=True, callback=_ids),
    switch("--ignore-eos", "Go on past the model's end tokens."),
    switch("--add-special-tokens/--no-add-special-tokens", "Let the tokenizer add BOS and the like."),
    switch(
        "--parse-special-tokens/--no-parse-special-tokens",
        "Read a special token's spelling as that token. The default only for a raw prompt that is one string.",
    ),
    switch("--skip-special-tokens/--no-skip-special-tokens", "Leave special tokens out of the text (the default)."),
    flag("--template-args", _json_object, "JSON", "Variables for the chat template."),
    flag("--logprobs", int, "N", "List each token's probability, and the N likeliest."),
    switch("--speculate/--no-speculate", "Guess ahead where it saves time (the default). Same output."),
    flag("--json-schema", lambda text: _json_object(file_or_text(text)), "FILE|JSON", "The reply fits this schema."),
    flag("--regex", str, "PATTERN", "The whole reply matches this."),
    flag("--grammar", file_or_text, "FILE|TEXT", "The reply fits this grammar, in GBNF or Lark."),
    flag(
        "--tools", lambda text: _json(file_or_text(text)), "FILE|JSON", "A list of functions that the model may call."
    ),
    flag("--tool-choice", _tool_choice, "auto|none|required|NAME", "Whether it must call one, or which."),
    switch("--parallel-tool-calls/--no-parallel-tool-calls", "Allow several calls in a reply (the default)."),
    switch(
        "--split-reasoning/--no-split-reasoning",
        "Keep thinking out of the answer. The default with tools, and in a chat with gpt-oss or Gemma 4.",
    ),
]
