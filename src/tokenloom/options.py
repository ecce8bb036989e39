"""Generation options: their names, checks and defaults."""

import math
import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeAlias, TypedDict, Unpack

from tokenloom.chat.tools import AUTO, Tool, ToolChoice, callable_tools, check_choice, check_tools
from tokenloom.checkpoint import generation_config
from tokenloom.checkpoint.config import Config
from tokenloom.errors import ArgumentError, CheckpointError, mention
from tokenloom.grammar import grammars
from tokenloom.grammar.grammars import Grammar
from tokenloom.inputs import checks


class Array(Protocol):
    """A one-dimensional array or tensor."""

    def tolist(self) -> Any: ...


Prompt: TypeAlias = str | Sequence[int] | Array | Sequence[Mapping[str, Any]]

MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_NGRAM_SIZE = 1024
_LARGE = 1e30


class Options(TypedDict, total=False):
    """The keywords of `generate` and its kin. None means unset. docs/python.md describes each."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    no_repeat_ngram_size: int | None
    bad_words_ids: Sequence[Sequence[int]] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_ids: Sequence[int] | None
    ignore_eos: bool | None
    add_special_tokens: bool | None
    parse_special_tokens: bool | None
    skip_special_tokens: bool | None
    template_args: Mapping[str, Any] | None
    logprobs: int | None
    speculate: bool | None
    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    split_reasoning: bool | None


# For callers that want the model's plain distribution: lifts a checkpoint's own rules, but for its `max_new_tokens`.
NO_CHECKPOINT_RULES: Options = {
    "min_tokens": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": (),
    "stop": (),
}


class Request:
    """A prompt for `generate_many`, with options that override the shared ones."""

    __slots__ = ("options", "prompt")

    def __init__(self, prompt: Prompt, **options: Unpack[Options]) -> None:
        checks.known_names(options, Options.__annotations__)
        self.prompt = prompt
        self.options = options

    def __repr__(self) -> str:
        return f"Request({', '.join([repr(self.prompt), *(f'{k}={v!r}' for k, v in self.options.items())])})"


@dataclass(frozen=True, slots=True)
class ResolvedOptions:
    """Checked options, with the neutral value for each that is unset."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    seed: int = field(default_factory=lambda: int.from_bytes(os.urandom(6)))  # exact as a JSON number
    stop: tuple[str, ...] = ()
    stop_ids: Sequence[int] = ()
    ignore_eos: bool = False
    add_special_tokens: bool | None = None
    parse_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    template_args: Mapping[str, Any] | None = None
    logprobs: int | None = None
    speculate: bool = True
    json_schema: Grammar | None = None
    regex: Grammar | None = None
    grammar: Grammar | None = None
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    split_reasoning: bool = False

    @property
    def shown_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice.mode == "none" else self.tools

    @property
    def structure(self) -> Grammar | None:
        return self.json_schema or self.regex or self.grammar


def offset_seed(seed: int, index: int) -> int:
    """The seed of the request at `index`, among several that share `seed`."""
    return seed + index if seed + index < 2**64 else seed + index - 2**64


def _stops(name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOPS:
        checks.refuse(name, value, f"a string or a list of at most {MAX_STOPS} strings")
    for string in strings:
        if not 0 < len(checks.text("a stop string", string)) <= MAX_STOP_LENGTH:
            checks.refuse("a stop string", string, f"1 to {MAX_STOP_LENGTH} characters long")
    return tuple(strings)


def _bias(name: str, value: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        checks.refuse(name, value, "a mapping from token ids to numbers")
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value]
    return {
        token: checks.number(f"{mention(name)}[{token}]", bias, -math.inf, _LARGE)
        for token, bias in zip(checks.token_ids(name, keys, vocab_size), value.values(), strict=True)
    }


def _words(name: str, value: object, vocab_size: int) -> list[list[int]]:
    if not isinstance(value, list | tuple):
        checks.refuse(name, value, "a list of words, each a list of token ids")
    words = [checks.token_ids(f"a word in {mention(name)}", word, vocab_size) for word in value]
    if not all(words):
        checks.refuse(f"a word in {mention(name)}", [], "one or more token ids")
    return words


def _once(read: Callable[[str, object], Grammar]) -> Callable[[str, object], Grammar]:
    """A batch's shared options are checked again with each item's own."""
    return lambda name, value: value if isinstance(value, Grammar) else read(name, value)


class OptionReader:
    """Checks options against one model, and fills in its generation config."""

    def __init__(self, vocab_size: int, generation: Config, speculate: bool = True) -> None:
        self._speculate: dict[str, Any] = {"speculate": speculate}
        self._checks: dict[str, Callable[[str, object], Any]] = {
            "max_tokens": partial(checks.integer, low=0),
            "min_tokens": partial(checks.integer, low=0),
            "temperature": partial(checks.number, low=0, high=_LARGE),
            "top_k": partial(checks.integer, low=0),
            "top_p": partial(checks.number, low=0, high=1),
            "min_p": partial(checks.number, low=0, high=1),
            "repetition_penalty": partial(checks.number, low=1 / _LARGE * 10, high=_LARGE),
            "presence_penalty": partial(checks.number, low=-_LARGE, high=_LARGE),
            "frequency_penalty": partial(checks.number, low=-_LARGE, high=_LARGE),
            "logit_bias": partial(_bias, vocab_size=vocab_size),
            "no_repeat_ngram_size": partial(checks.integer, low=0, high=MAX_NGRAM_SIZE),
            "bad_words_ids": partial(_words, vocab_size=vocab_size),
            "seed": partial(checks.integer, low=-(2**63), high=2**64 - 1),
            "stop": _stops,
            "stop_ids": lambda name, ids: checks.token_ids(
                name, list(ids) if isinstance(ids, Set) else ids, vocab_size
            ),
            "ignore_eos": checks.boolean,
            "add_special_tokens": checks.boolean,
            "parse_special_tokens": checks.boolean,
            "skip_special_tokens": checks.boolean,
            "template_args": checks.variables,
            "logprobs": partial(checks.integer, low=0, high=vocab_size),
            "speculate": checks.boolean,
            "json_schema": _once(grammars.from_schema),
            "regex": _once(grammars.from_regex),
            "grammar": _once(grammars.from_grammar),
            "tools": check_tools,
            "tool_choice": check_choice,
            "parallel_tool_calls": checks.boolean,
            "split_reasoning": checks.boolean,
        }
        try:
            self.defaults = self.check(generation_config.sampling_defaults(generation))
            self._rules = self.check(generation_config.rule_defaults(generation, vocab_size))
            self._biases = _bias("sequence_bias", generation_config.token_biases(generation, vocab_size), vocab_size)
        except ArgumentError as error:
            raise CheckpointError(f"{generation.path}: {error}") from None

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options that are set, checked."""
        checks.known_names(options, self._checks)
        return {name: self._checks[name](name, value) for name, value in options.items() if value is not None}

    def _rules_beside(self, checked: Mapping[str, Any]) -> dict[str, Any]:
        """The checkpoint's rules, with its two lengths giving way to the request's."""
        rules = dict(self._rules)
        if "max_tokens" in rules:
            rules["max_tokens"] = max(rules["max_tokens"], checked.get("min_tokens", 0))
        if "min_tokens" in rules:
            rules["min_tokens"] = min(rules["min_tokens"], (rules | dict(checked)).get("max_tokens", math.inf))
        return rules

    @property
    def interactive_defaults(self) -> dict[str, Any]:
        """The commands' sampling options. Neutral values ramble, so these stand in where the checkpoint is silent."""
        return {"temperature": 0.8, "top_k": 40, "top_p": 0.95} | self.defaults

    def resolve(self, options: Mapping[str, Any]) -> ResolvedOptions:
        checked = self.check(options)
        implied: dict[str, Any] = {"split_reasoning": bool(checked.get("tools"))}
        if self._biases:
            checked["logit_bias"] = self._biases | checked.get("logit_bias", {})
        resolved = ResolvedOptions(**self._speculate | self.defaults | self._rules_beside(checked) | implied | checked)
        callable_tools(resolved.tools, resolved.tool_choice)
        if resolved.max_tokens is not None and resolved.min_tokens > resolved.max_tokens:
            raise ArgumentError(
                f"<opt:min_tokens> ({resolved.min_tokens}) is more than <opt:max_tokens> ({resolved.max_tokens})"
            )
        if len(given := [each for each in (resolved.json_schema, resolved.regex, resolved.grammar) if each]) > 1:
            names = " and ".join(mention(each.option) for each in given)
            raise ArgumentError(f"{names} cannot be used together. Give one")
        return resolved
