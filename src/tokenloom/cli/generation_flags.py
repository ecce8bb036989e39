"""The generation options, spelled with dashes."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from tokenloom.errors import ArgumentError


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ArgumentError(f"{flag} must be a JSON object, not {text[:80]!r}")
    return value


def _biases(text: str) -> dict[Any, Any]:
    if text.lstrip().startswith("{"):
        return _json_object("--logit-bias", text)
    try:
        token, bias = text.split("=")
        return {int(token): float(bias)}
    except ValueError:
        raise ArgumentError(f"--logit-bias must look like 42=-1.5, or be a JSON object, not {text[:80]!r}") from None


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentError(f"--stop-ids must be token ids such as 2,17, not {text[:80]!r}") from None


@dataclass
class GenerationFlags:
    max_tokens: Annotated[int | None, Option(help="Most new tokens. Unset: until the window is full.")] = None
    min_tokens: Annotated[int | None, Option(help="Do not stop before this many.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy. Unset: the model's own, or 0.8.")] = None
    top_k: Annotated[int | None, Option(help="0 is off. Unset: the model's own, or 40.")] = None
    top_p: Annotated[float | None, Option(help="1 is off. Unset: the model's own, or 0.95.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens already seen.")] = None
    presence_penalty: Annotated[float | None, Option(help="Taken from a generated token's logit once.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Taken from it for each time it was generated.")] = None
    logit_bias: Annotated[list[str] | None, Option(metavar="ID=BIAS", help="Added to a logit. Repeatable.")] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same reply.")] = None
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="Stop before this text. Repeatable.")] = None
    stop_ids: Annotated[list[str] | None, Option(metavar="ID,...", help="Stop at these tokens.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end tokens.")] = False
    add_special_tokens: Annotated[bool | None, Option(help="Let the tokenizer add BOS and the like.")] = None
    skip_special_tokens: Annotated[bool, Option(help="Leave special tokens out of the text.")] = True
    template_args: Annotated[str | None, Option(metavar="JSON", help="Variables for the chat template.")] = None
    logprobs: Annotated[int | None, Option(metavar="N", help="List each token's probability and N likeliest.")] = None

    def options(self) -> dict[str, Any]:
        """Those that are set, as the library takes them."""
        parsed = {
            "logit_bias": {token: bias for text in self.logit_bias or () for token, bias in _biases(text).items()},
            "stop_ids": [token for text in self.stop_ids or () for token in _ids(text)],
            "template_args": None if self.template_args is None else _json_object("--template-args", self.template_args),
        }
        return {name: value for name, value in (vars(self) | parsed).items() if value is not None}
