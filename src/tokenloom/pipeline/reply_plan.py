"""Turns a request's tools, thinking and constraint into a reader for its reply and one grammar."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tokenloom.chat.format import chat_format
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.conventions.detection import convention_of, convention_without_tools
from tokenloom.chat.replies.conventions.harmony import Harmony
from tokenloom.chat.replies.reader import Prefill, ReplyReader
from tokenloom.chat.replies.scanner import CopyText, ReplyBuffer, Scanner
from tokenloom.chat.replies.stray_calls import StrayCalls
from tokenloom.chat.replies.thinking import ThinkingSection, find_thinking
from tokenloom.chat.tools import Tool, callable_tools
from tokenloom.errors import ArgumentError, mention
from tokenloom.grammar.grammars import Grammar
from tokenloom.grammar.lark import Lark
from tokenloom.options import ResolvedOptions
from tokenloom.text.codec import Codec
from tokenloom.text.control_tokens import THINKING


def _tools_rule(
    lark: Lark,
    options: ResolvedOptions,
    tools: Sequence[Tool],
    convention: Convention,
    thinking: ThinkingSection | None,
) -> str:
    choice, grammar = options.tool_choice, options.output_grammar
    required, parallel = choice.mode == "required", options.parallel_tool_calls and choice.name is None
    schemas = {tool.name: tool.schema if required or tool.strict else {"type": "object"} for tool in tools}
    arguments = {name: convention.arguments_rule(lark, name, schema) for name, schema in schemas.items()}
    if required:
        return convention.calls_rule(lark, arguments, parallel)
    if grammar is None:
        return convention.free_rule(lark, arguments, parallel, *([thinking.opening()] if thinking else []))
    if not (options.json_schema and convention.always_marked):
        raise ArgumentError(
            f"With tools and {mention(grammar.option)}, a call could not be told from an answer"
            f"{' in this model' if options.json_schema else ''}. Set <opt:tool_choice> to 'required' or 'none'"
        )
    answer = convention.answer_rule(lark, lark.subgrammar(grammar.lark))
    return f"{convention.calls_rule(lark, arguments, parallel)} | {answer}"


def _constrains_calls(options: ResolvedOptions, tools: Sequence[Tool]) -> bool:
    limited = options.tool_choice.mode == "required" or not options.parallel_tool_calls or options.output_grammar
    return any(limited or tool.strict for tool in tools)


def _grammar(
    codec: Codec,
    options: ResolvedOptions,
    tools: Sequence[Tool],
    convention: Convention | None,
    thinking: ThinkingSection | None,
) -> Grammar | None:
    lark, grammar = Lark(codec), options.output_grammar
    if convention and _constrains_calls(options, tools):
        option = f"tools with {mention(grammar.option)}" if grammar else "tools"
        answer = _tools_rule(lark, options, tools, convention, thinking)
    elif grammar and convention:
        option, answer = grammar.option, convention.answer_rule(lark, lark.subgrammar(grammar.lark))
    elif grammar and thinking:
        option, answer = grammar.option, lark.subgrammar(grammar.lark)
    else:
        return grammar
    mentions = convention.markers if convention else ()
    if thinking:
        lead = thinking.rule(lark, mentions, _is_free(options))
    else:
        lead = convention.lead_rule(lark) if convention else ""
    # Such a reply may end with a call, which the reader then checks.
    unclosed = f" | {thinking.unclosed_rule(lark, mentions)}" if thinking and _is_free(options) else ""
    return Grammar(option, lark.grammar(f"{lead} ({answer}){unclosed}"))


def _is_free(options: ResolvedOptions) -> bool:
    """Whether the reply may be any text."""
    return options.tool_choice.mode != "required" and options.output_grammar is None


def _text_copier(options: ResolvedOptions, tools: Sequence[Tool], convention: Convention | None) -> CopyText:
    """Returns how the reader copies text. Where the reply may be any text, that also finds unmarked calls."""
    if not (tools and convention and _is_free(options)):
        return Scanner.copy_until
    openings = convention.openings([tool.name for tool in tools])
    strict = {tool.name: tool.schema for tool in tools if tool.strict}
    return StrayCalls(convention, openings, strict, options.parallel_tool_calls).copy_until


def _prefill(begun: str, tools: Sequence[Tool], convention: Convention | None) -> Prefill:
    """Splits a continued message's content, after its thinking, into text and an unfinished call."""
    for _, closer in THINKING:
        begun = begun.split(closer, 1)[1].lstrip() if closer in begun else begun
    if convention is None or not tools or not begun.strip():
        return Prefill(begun)
    text, marker, call = begun.rpartition(convention.markers[0])
    scan = Scanner({tool.name: tool.schema for tool in tools}, ReplyBuffer(call))
    waits = any(True for _ in convention.read_calls(scan))
    return Prefill(text, marker + call) if waits and (marker or not convention.always_marked) else Prefill(begun)


def plan_reply(
    codec: Codec, options: ResolvedOptions, new_turn: bool, ids: Sequence[int], begun: str = ""
) -> tuple[Callable[[int], ReplyReader], Grammar | None]:
    """Returns what makes a reader from a seed, and the grammar, for replies to the prompt `ids`.

    `new_turn` says that they end by opening an assistant's turn. `begun` is the content of a continued turn instead.
    """
    tools = callable_tools(options.tools, options.tool_choice)
    if tools:
        convention: Convention | None = convention_of(chat_format(codec, with_tools=True).dialect)
    else:
        convention = convention_without_tools(codec.template or "") if options.split_reasoning else None
    convention = convention and convention.after(codec, ids, options.split_reasoning)
    thinking, is_constrained = None, options.output_grammar or _constrains_calls(options, tools)
    if options.split_reasoning and not isinstance(convention, Harmony):
        thinking = find_thinking(codec, bool(tools), ids, new_turn, begun)
        if thinking and not thinking.expected and is_constrained:
            thinking = None
    prefill = Prefill() if thinking else _prefill(begun, tools, convention)
    if prefill.call and is_constrained:
        raise ArgumentError(
            "The last message ends inside a call, whose rest cannot be held to a schema. End it before the call, or "
            "leave out strict, <opt:tool_choice>, <opt:parallel_tool_calls> and <opt:json_schema>"
        )
    prompt = tuple(ids) if tools else ()  # it keeps calls' ids apart among requests that share a seed

    def reader(seed: int) -> ReplyReader:
        copy_text = _text_copier(options, tools, convention)
        return ReplyReader(codec, thinking, convention, tools, copy_text, prefill, options.stop, (seed, prompt))

    grammar = _grammar(codec, options, tools, convention, thinking)
    return reader, replace(grammar, written=prefill.text) if grammar and options.output_grammar else grammar
