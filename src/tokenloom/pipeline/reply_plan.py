"""Builds the reader and the grammar for a reply that may hold thinking or tool calls."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom.chat.format import chat_format
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.conventions.detection import convention_of
from tokenloom.chat.replies.conventions.harmony import CHANNEL, Harmony
from tokenloom.chat.replies.lark import Lark
from tokenloom.chat.replies.reader import ReplyReader, Start, Stops
from tokenloom.chat.replies.scanner import Feed, Scanner
from tokenloom.chat.replies.stray_calls import StrayCalls
from tokenloom.chat.replies.thinking import Thinking, find_thinking
from tokenloom.chat.tools import Tool, callable_tools
from tokenloom.errors import ArgumentError, mention
from tokenloom.grammar.grammars import Grammar
from tokenloom.options import ResolvedOptions
from tokenloom.text.codec import Codec
from tokenloom.text.control_tokens import THINKING


def _convention(codec: Codec) -> Convention:
    if (convention := convention_of(chat_format(codec, with_tools=True).dialect)) is None:
        raise ArgumentError(
            "This model's chat template writes calls in a way that tools cannot read: it knows Hermes's, Qwen's, "
            "Gemma 4's, gpt-oss's, Llama 3's and Mistral's. "
            "Give the tools in <opt:template_args> and read the calls from "
            "the text, or load the model with another <opt:chat_template>"
        )
    return convention


def _nested(lark: Lark, grammar: Grammar) -> str:
    return lark.rule(f"%lark {{\n{grammar.lark}\n}}")


def _tools_rule(
    lark: Lark, options: ResolvedOptions, tools: Sequence[Tool], convention: Convention, thinking: Thinking | None
) -> str:
    choice, structure = options.tool_choice, options.structure
    required, parallel = choice.mode == "required", options.parallel_tool_calls and choice.name is None
    schemas = {tool.name: tool.schema if required or tool.strict else {"type": "object"} for tool in tools}
    arguments = {name: convention.arguments_rule(lark, name, schema) for name, schema in schemas.items()}
    if required:
        return convention.calls_rule(lark, arguments, parallel)
    if structure is None:
        return convention.free_rule(lark, arguments, parallel, *([thinking.opening()] if thinking else []))
    if not (options.json_schema and convention.always_marked):
        raise ArgumentError(
            f"With tools and {mention(structure.option)}, a call could not be told from an answer"
            f"{' in this model' if options.json_schema else ''}. Set <opt:tool_choice> to 'required' or 'none'"
        )
    answer = convention.answer_rule(lark, _nested(lark, structure))
    return f"{convention.calls_rule(lark, arguments, parallel)} | {answer}"


def _constrains_calls(options: ResolvedOptions, tools: Sequence[Tool]) -> bool:
    limited = options.tool_choice.mode == "required" or not options.parallel_tool_calls or options.structure
    return any(limited or tool.strict for tool in tools)


def _grammar(
    codec: Codec,
    options: ResolvedOptions,
    tools: Sequence[Tool],
    convention: Convention | None,
    thinking: Thinking | None,
) -> Grammar | None:
    lark, structure = Lark(codec), options.structure
    if convention and _constrains_calls(options, tools):
        option = f"tools with {mention(structure.option)}" if structure else "tools"
        answer = _tools_rule(lark, options, tools, convention, thinking)
    elif structure and convention:
        option, answer = structure.option, convention.answer_rule(lark, _nested(lark, structure))
    elif structure and thinking:
        option, answer = structure.option, _nested(lark, structure)
    else:
        return structure
    mentions = convention.markers if convention else ()
    lead = thinking.rule(lark, mentions) if thinking else convention.lead_rule(lark) if convention else ""
    # Such a reply may end with a call, which the reader then checks.
    unclosed = f" | {thinking.unclosed_rule(lark, mentions)}" if thinking and _is_free(options) else ""
    return Grammar(option, lark.grammar(f"{lead} ({answer}){unclosed}"))


def _is_free(options: ResolvedOptions) -> bool:
    """Whether the reply may be any text."""
    return options.tool_choice.mode != "required" and options.structure is None


def _strays(options: ResolvedOptions, tools: Sequence[Tool], convention: Convention | None) -> StrayCalls | None:
    if not (tools and convention and _is_free(options)):
        return None
    openings = convention.openings([tool.name for tool in tools])
    strict = {tool.name: tool.schema for tool in tools if tool.strict}
    return StrayCalls(convention, openings, strict, options.parallel_tool_calls)


def _start(begun: str, tools: Sequence[Tool], convention: Convention | None) -> Start:
    """Splits what follows a continued message's thinking into text and an unfinished tool call."""
    for _, closer in THINKING:
        begun = begun.split(closer, 1)[1].lstrip() if closer in begun else begun
    if convention is None or not tools or not begun.strip():
        return Start(begun)
    text, marker, call = begun.rpartition(convention.markers[0])
    scan = Scanner({tool.name: tool.schema for tool in tools}, Feed(call))
    waits = any(True for _ in convention.read_calls(scan))
    return Start(text, marker + call) if waits and (marker or not convention.always_marked) else Start(begun)


def _stops(codec: Codec, stops: Sequence[str], markers: Sequence[str]) -> Stops:
    """Sorts stop strings. One with a special token counts anywhere in a reply, unless it is just one of `markers`."""
    joined = "".join(stops).encode()
    special = [data for id in (codec.special_ids if stops else ()) if (data := codec.bytes[id]) and data in joined]
    anywhere = [s for s in stops if s.strip() not in markers and any(data in s.encode() for data in special)]
    return Stops([stop for stop in stops if stop not in anywhere], anywhere)


def plan_reply(
    codec: Codec, options: ResolvedOptions, new_turn: bool, ids: Sequence[int], begun: str = ""
) -> tuple[ReplyReader, Grammar | None]:
    """Returns the reader for a request's reply, and the grammar that constrains it, if any.

    `new_turn` says that the prompt `ids` end by opening an assistant's turn, not in a string or a continued turn.
    `begun` is the content of a continued turn. A constraint goes on from it, if it fits.
    """
    tools = callable_tools(options.tools, options.tool_choice)
    convention = _convention(codec) if tools else None
    thinking, is_constrained = None, options.structure or _constrains_calls(options, tools)
    if isinstance(convention, Harmony) or (
        options.split_reasoning and not tools and codec.template and CHANNEL in codec.template
    ):
        convention = Harmony.after(codec, ids, options.split_reasoning)
    elif options.split_reasoning:
        thinking = find_thinking(codec, bool(tools), ids, new_turn, begun)
        if thinking and not thinking.expected and is_constrained:
            thinking = None
    start = Start() if thinking else _start(begun, tools, convention)
    if start.call and is_constrained:
        raise ArgumentError(
            "The last message ends inside a call, whose rest cannot be held to a schema. End it before the call, or "
            "leave out strict, <opt:tool_choice>, <opt:parallel_tool_calls> and <opt:json_schema>"
        )
    markers = [*(convention.markers if convention else ()), *((thinking.opener, thinking.closer) if thinking else ())]
    strays, stops = _strays(options, tools, convention), _stops(codec, options.stop, markers)
    origin = options.seed, tuple(ids) if tools else ()  # the prompt keeps ids apart among requests that share a seed
    reader = ReplyReader(thinking, convention, tools, strays, start, stops, origin)
    grammar = _grammar(codec, options, tools, convention, thinking)
    return reader, replace(grammar, written=start.text) if grammar and options.structure else grammar
