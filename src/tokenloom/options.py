"""Generation options. Each is declared once, in `Options`: the checks, flags and HTTP fields all come from there."""

import math
import os
from collections.abc import Callable, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, Protocol, TypeAlias, TypedDict, Unpack, cast, get_args

from tokenloom.chat.tools import AUTO, Tool, callable_tools, check_choice, check_tools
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
PYTHON_ONLY = "python"  # the syntax of an option that no flag, cell or field can spell
_LARGE = 1e30
_VOCAB_SIZE = object()  # in an option's limits, stands for the model's
_PLAIN_CHECKS: dict[str, Callable[..., Any]] = {
    "int": checks.integer,
    "float": checks.number,
    "bool": checks.boolean,
    "str": checks.text,
}


class Option(NamedTuple):
    """What is declared about a generation option. An int, float, bool or str needs no `syntax` or `check`."""

    help: str
    default: Any = None  # when neither the request nor the checkpoint sets it
    limits: tuple[Any, ...] = ()
    check: Callable[..., Any] | None = None  # takes the name, the value and the limits, and returns what is used
    syntax: str = ""  # how a flag or a table's cell spells a value: a key of _SYNTAXES in cli/generation_flags.py
    metavar: str | None = None  # for --help, in place of the syntax's
    http: bool = True  # an HTTP body takes it under this name. Otherwise each API has its own spelling, or none
    affects_output: bool = True  # so a batch job cannot resume with another value

    def checked(self, name: str, value: object, vocab_size: int) -> Any:
        limits = (vocab_size if limit is _VOCAB_SIZE else limit for limit in self.limits)
        return (self.check or _PLAIN_CHECKS[self.syntax])(name, value, *limits)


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


def _stop_ids(name: str, value: object, vocab_size: int) -> list[int]:
    return checks.token_ids(name, list(value) if isinstance(value, Set) else value, vocab_size)


def _words(name: str, value: object, vocab_size: int) -> list[list[int]]:
    if not isinstance(value, list | tuple):
        checks.refuse(name, value, "a list of words, each a list of token ids")
    words = [checks.token_ids(f"a word in {mention(name)}", word, vocab_size) for word in value]
    if not all(words):
        checks.refuse(f"a word in {mention(name)}", [], "one or more token ids")
    return words


def _processor(name: str, value: object) -> object:
    return value if callable(value) else checks.refuse(name, value, "a function of (token_ids, logits)")


def _grammar(translate: Callable[[str, object], Grammar]) -> Callable[[str, object], Grammar]:
    """Makes a check that passes a `Grammar` through, since shared options are checked again with each request."""
    return lambda name, value: value if isinstance(value, Grammar) else translate(name, value)


class Options(TypedDict, total=False):
    """The keywords of `generate` and its kin. None means unset. docs/python.md describes each."""

    max_tokens: Annotated[
        int | None, Option("Most new tokens. Default: the model's own, or a full window.", limits=(0,), http=False)
    ]
    min_tokens: Annotated[int | None, Option("Do not stop before this many.", default=0, limits=(0,))]
    temperature: Annotated[
        float | None, Option("0 is greedy. Default: the model's own, or 0.8.", default=1.0, limits=(0, _LARGE))
    ]
    top_k: Annotated[int | None, Option("0 is off. Default: the model's own, or 40.", default=0, limits=(0,))]
    top_p: Annotated[float | None, Option("1 is off. Default: the model's own, or 0.95.", default=1.0, limits=(0, 1))]
    min_p: Annotated[float | None, Option("Drop tokens below this share of the likeliest.", default=0.0, limits=(0, 1))]
    repetition_penalty: Annotated[
        float | None, Option("Above 1 discourages tokens already seen.", default=1.0, limits=(1 / _LARGE * 10, _LARGE))
    ]
    presence_penalty: Annotated[
        float | None, Option("Subtracted once from a generated token's logit.", default=0.0, limits=(-_LARGE, _LARGE))
    ]
    frequency_penalty: Annotated[
        float | None, Option("Subtracted for each use.", default=0.0, limits=(-_LARGE, _LARGE))
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Option("Added to a logit. Repeatable.", default={}, limits=(_VOCAB_SIZE,), check=_bias, syntax="biases"),
    ]
    no_repeat_ngram_size: Annotated[
        int | None, Option("No run of N tokens comes twice. 0 is off.", default=0, limits=(0, MAX_NGRAM_SIZE))
    ]
    bad_words_ids: Annotated[
        Sequence[Sequence[int]] | None,
        Option("Banned runs, like [[5],[6,7]].", default=(), limits=(_VOCAB_SIZE,), check=_words, syntax="json"),
    ]
    logits_processor: Annotated[
        Callable[[Any, Any], Any] | None,
        Option("Gives the logits to sample from.", check=_processor, syntax=PYTHON_ONLY, http=False),
    ]
    seed: Annotated[int | None, Option("The same seed gives the same reply.", limits=(-(2**63), 2**64 - 1))]
    stop: Annotated[
        str | Sequence[str] | None,
        Option("Stop before this. Repeatable. In Bash, a newline is $'\\n'.", default=(), check=_stops, syntax="texts"),
    ]
    stop_ids: Annotated[
        Sequence[int] | None,
        Option("Stop at these tokens.", default=(), limits=(_VOCAB_SIZE,), check=_stop_ids, syntax="ids"),
    ]
    ignore_eos: Annotated[
        bool | None, Option("Go on past end tokens.", default=False, check=checks.boolean, syntax="switch")
    ]
    add_special_tokens: Annotated[bool | None, Option("Let the tokenizer add BOS and the like.")]
    parse_special_tokens: Annotated[bool | None, Option("Read special tokens in the text. Default: for a raw string.")]
    skip_special_tokens: Annotated[bool | None, Option("Hide special tokens (the default).", default=True)]
    template_args: Annotated[
        Mapping[str, Any] | None,
        Option("Variables for the chat template.", check=checks.variables, syntax="object", http=False),
    ]
    logprobs: Annotated[
        int | None, Option("List each token's probability, and the N likeliest.", limits=(0, _VOCAB_SIZE), http=False)
    ]
    suffix: Annotated[str | None, Option("The text after a gap, which the reply fills.")]
    adapter_name: Annotated[str | None, Option("One of the adapters that the model was loaded with.")]
    speculate: Annotated[
        bool | None, Option("Speculative decoding (the default). Same output.", default=True, affects_output=False)
    ]
    json_schema: Annotated[
        Mapping[str, Any] | type | None,
        Option("The reply fits this schema.", check=_grammar(grammars.from_schema), syntax="schema"),
    ]
    regex: Annotated[
        str | None, Option("The whole reply matches this.", check=_grammar(grammars.from_regex), metavar="PATTERN")
    ]
    grammar: Annotated[
        str | None,
        Option("The reply fits this GBNF or Lark.", check=_grammar(grammars.from_grammar), syntax="document"),
    ]
    tools: Annotated[
        Sequence[Mapping[str, Any]] | None,
        Option("Functions that the model may call.", default=(), check=check_tools, syntax="schemas", http=False),
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None,
        Option("Whether it must call one, or which.", default=AUTO, check=check_choice, syntax="choice", http=False),
    ]
    parallel_tool_calls: Annotated[bool | None, Option("Allow several calls (the default).", default=True, http=False)]
    split_reasoning: Annotated[
        bool | None,
        Option("Keep thinking out of the answer. Default: with tools, gpt-oss or Gemma 4.", default=False, http=False),
    ]
    thinking_budget: Annotated[int | None, Option("Close the thinking after this many tokens.", limits=(0,))]


def _declared(hint: Any) -> Option:
    option: Option = hint.__metadata__[0]
    return option if option.syntax else option._replace(syntax=get_args(hint.__origin__)[0].__name__)


OPTIONS = {name: _declared(hint) for name, hint in Options.__annotations__.items()}
WRITTEN_OPTIONS = {name: option for name, option in OPTIONS.items() if option.syntax != PYTHON_ONLY}
HTTP_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.http)
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}

# For callers that want the model's plain distribution. It lifts a checkpoint's own rules, except `max_new_tokens`.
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
        checks.known_names(options, OPTIONS)
        self.prompt = prompt
        self.options = options

    def __repr__(self) -> str:
        return f"Request({', '.join([repr(self.prompt), *(f'{k}={v!r}' for k, v in self.options.items())])})"


class ResolvedOptions(SimpleNamespace):
    """A request's options as attributes: what each one's check returned, or its default if it is unset."""

    @property
    def shown_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice.mode == "none" else self.tools

    @property
    def output_grammar(self) -> Grammar | None:
        return cast("Grammar | None", self.json_schema or self.regex or self.grammar)


def offset_seed(seed: int, index: int) -> int:
    """Returns the seed of the request at `index`, among several that share `seed`."""
    return seed + index if seed + index < 2**64 else seed + index - 2**64


def choice_seed(seed: int, index: int) -> int:
    """Returns the seed of one prompt's choice at `index`. It is a hash, so that nearby seeds share no choices."""
    if not index:
        return seed
    import hashlib

    return int.from_bytes(hashlib.sha256(f"{seed % 2**64} {index}".encode()).digest()[:6])  # exact as a JSON number


class OptionReader:
    """Checks options against one model, and fills in its generation config."""

    def __init__(self, vocab_size: int, generation: Config, speculate: bool = True) -> None:
        self._vocab_size = vocab_size
        try:
            self._sampling = self.check(generation_config.sampling_defaults(generation))
            self._rules = self.check(generation_config.rule_defaults(generation, vocab_size))
            self._biases = _bias("sequence_bias", generation_config.token_biases(generation, vocab_size), vocab_size)
        except ArgumentError as error:  # without its marks, since it names a field of the file and not a flag
            raise CheckpointError(f"{generation.path}: {error}") from None
        self._defaults = _DEFAULTS | {"speculate": speculate} | self._sampling

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Validates options, and drops unset ones."""
        checks.known_names(options, OPTIONS)
        size = self._vocab_size
        return {name: OPTIONS[name].checked(name, value, size) for name, value in options.items() if value is not None}

    def _rules_beside(self, checked: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the checkpoint's rules, with its `max_tokens` and `min_tokens` adjusted to fit the request's."""
        rules = dict(self._rules)
        if "max_tokens" in rules:
            rules["max_tokens"] = max(rules["max_tokens"], checked.get("min_tokens", 0))
        if "min_tokens" in rules:
            rules["min_tokens"] = min(rules["min_tokens"], (rules | dict(checked)).get("max_tokens", math.inf))
        return rules

    @property
    def interactive_defaults(self) -> dict[str, Any]:
        """The commands' default sampling: the checkpoint's, or else mild values, since neutral ones ramble."""
        return {"temperature": 0.8, "top_k": 40, "top_p": 0.95} | self._sampling

    def resolve(self, options: Mapping[str, Any]) -> ResolvedOptions:
        """Validates a request's options, and fills in the rest from the checkpoint and the declared defaults."""
        checked = self.check(options)
        checked.setdefault("split_reasoning", bool(checked.get("tools")) or "thinking_budget" in checked)
        if "seed" not in checked:
            checked["seed"] = int.from_bytes(os.urandom(6))  # exact as a JSON number
        if self._biases:
            checked["logit_bias"] = self._biases | checked.get("logit_bias", {})
        resolved = ResolvedOptions(**self._defaults | self._rules_beside(checked) | checked)
        callable_tools(resolved.tools, resolved.tool_choice)
        if resolved.max_tokens is not None and resolved.min_tokens > resolved.max_tokens:
            raise ArgumentError(
                f"<opt:min_tokens> ({resolved.min_tokens}) is more than <opt:max_tokens> ({resolved.max_tokens})"
            )
        if resolved.thinking_budget is not None and not resolved.split_reasoning:
            raise ArgumentError("<opt:thinking_budget> needs <opt:split_reasoning>, which finds the thinking")
        if len(given := [each for each in (resolved.json_schema, resolved.regex, resolved.grammar) if each]) > 1:
            names = " and ".join(mention(each.option) for each in given)
            raise ArgumentError(f"{names} cannot be used together. Give one")
        return resolved
