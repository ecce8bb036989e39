"""What a request's tools and thinking come to: a reader for its reply, and a grammar."""

from collections.abc import Sequence

from tokenloom.errors import ArgumentError
from tokenloom.options import Settings
from tokenloom.replies.conventions.base import Convention
from tokenloom.replies.conventions.harmony import CHANNEL, Harmony
from tokenloom.replies.dialect import dialect_of
from tokenloom.replies.lark import Lark
from tokenloom.replies.reader import ReplyReader
from tokenloom.replies.thinking import Thinking, find_thinking
from tokenloom.structure.grammars import Grammar
from tokenloom.text.codec import Codec
from tokenloom.tools import Tool, callable_tools


def _convention(codec: Codec) -> Convention:
    if (convention := dialect_of(codec.chat_template(True)).convention) is None:
        raise ArgumentError(
            "This model's chat template writes calls in a way that tools cannot read: it knows Hermes's, Qwen's, "
            "Gemma 4's, gpt-oss's, Llama 3's and Mistral's. Give the tools in template_args and read the calls from "
            "the text, or load the model with another chat_template"
        )
    return convention


def _nested(lark: Lark, grammar: Grammar) -> str:
    return lark.rule(f"%lark {{\n{grammar.lark}\n}}")


def _tools_rule(
    lark: Lark, settings: Settings, tools: Sequence[Tool], convention: Convention, thinking: Thinking | None
) -> str:
    choice, structure = settings.tool_choice, settings.structure
    required, parallel = choice.mode == "required", settings.parallel_tool_calls and choice.name is None
    schemas = {tool.name: tool.schema if required or tool.strict else {"type": "object"} for tool in tools}
    arguments = {name: convention.arguments_rule(lark, name, schema) for name, schema in schemas.items()}
    if required:
        return convention.calls_rule(lark, arguments, parallel)
    if structure is None:
        return convention.free_rule(lark, arguments, parallel, *([thinking.opening()] if thinking else []))
    if not (settings.json_schema and convention.always_marked):
        raise ArgumentError(
            f"With tools and {structure.option}, a call could not be told from an answer"
            f"{' in this model' if settings.json_schema else ''}. Set tool_choice to 'required' or 'none'"
        )
    answer = convention.answer_rule(lark, _nested(lark, structure))
    return f"{convention.calls_rule(lark, arguments, parallel)} | {answer}"


def _constrains_calls(settings: Settings, tools: Sequence[Tool]) -> bool:
    limited = settings.tool_choice.mode == "required" or not settings.parallel_tool_calls or settings.structure
    return any(limited or tool.strict for tool in tools)


def _grammar(
    codec: Codec, settings: Settings, tools: Sequence[Tool], convention: Convention | None, thinking: Thinking | None
) -> Grammar | None:
    lark, structure = Lark(codec), settings.structure
    if convention and _constrains_calls(settings, tools):
        option = f"tools with {structure.option}" if structure else "tools"
        answer = _tools_rule(lark, settings, tools, convention, thinking)
    elif structure and convention:
        option, answer = structure.option, convention.answer_rule(lark, _nested(lark, structure))
    elif structure and thinking:
        option, answer = structure.option, _nested(lark, structure)
    else:
        return structure
    lead = thinking.rule(lark) if thinking else convention.lead_rule(lark) if convention else ""
    return Grammar(option, "\n".join([f"start: {lead} ({answer})", *lark.lines]))


def plan_reply(
    codec: Codec, settings: Settings, new_turn: bool, ids: Sequence[int]
) -> tuple[ReplyReader, Grammar | None]:
    """`new_turn` says that the prompt `ids` end by opening an assistant's turn, not in a string or a continued turn."""
    tools = callable_tools(settings.tools, settings.tool_choice)
    convention = _convention(codec) if tools else None
    thinking = None
    if isinstance(convention, Harmony) or (not tools and codec.template and codec.template.mentions(CHANNEL)):
        convention = Harmony.after(codec, ids, settings.split_reasoning)
    elif settings.split_reasoning:
        thinking = find_thinking(codec, bool(tools), ids, new_turn)
        if not thinking.expected and (settings.structure or _constrains_calls(settings, tools)):
            thinking = None
    # The prompt keeps calls' ids apart among requests that share a seed.
    reader = ReplyReader(thinking, convention, tools, settings.stop, (settings.seed, tuple(ids) if tools else ()))
    return reader, _grammar(codec, settings, tools, convention, thinking)
