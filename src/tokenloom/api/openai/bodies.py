"""What each endpoint's body asks the model for: the prompt, and generation options."""

from typing import Any, TypeAlias

from tokenloom.api.openai.fields import Fields, a_list
from tokenloom.api.openai.messages import read_chat_choice, read_chat_tools, read_messages, tool_options
from tokenloom.api.openai.options import (
    STATELESS,
    read_effort,
    read_format,
    read_hosting_fields,
    read_max_tokens,
    read_options,
    read_template_args,
)
from tokenloom.api.openai.response_input import read_input, read_tool_choice, read_tools
from tokenloom.inputs import checks

MAX_LOGPROBS = 20
_RESPONSE_LOGPROBS = "message.output_text.logprobs"

Body: TypeAlias = tuple[list[Any], dict[str, Any]]  # the prompts, and their options


def read_chat(fields: Fields) -> Body:
    options, messages = read_options(fields), read_messages(fields)
    options |= {
        "split_reasoning": True,
        "logprobs": _chat_logprobs(fields),
        **read_max_tokens(fields, "max_completion_tokens", "max_tokens"),
        **read_template_args(fields, read_effort(fields, "reasoning_effort")),
        **read_format(fields.inner("response_format"), options, nested=True),
        **tool_options(fields, read_chat_tools(fields), read_chat_choice(fields)),
    }
    read_hosting_fields(fields)
    fields.unsupported("modalities", ["text"], why="replies are text")
    fields.unsupported("audio", why="replies are text")
    fields.unsupported("functions", [], why="use tools")
    fields.unsupported("function_call", "none", why="use tool_choice")
    fields.unsupported("verbosity", "medium")
    fields.unsupported("prediction")
    fields.unsupported("web_search_options")
    return [messages], options


def read_completion(fields: Fields, choices: int = 1) -> Body:
    options, prompts = read_options(fields), fields.need("prompt", _prompts)
    options |= {
        "logprobs": fields.get("logprobs", checks.integer, 0, MAX_LOGPROBS),
        **read_max_tokens(fields, "max_tokens"),
        **read_format(fields.inner("response_format"), options, nested=True),
    }
    fields.unsupported("best_of", choices, 1)
    fields.unsupported("suffix", "")
    return prompts, options


def read_response(fields: Fields) -> Body:
    options, messages, text = read_options(fields), read_input(fields), fields.inner("text")
    options |= {
        "split_reasoning": True,
        "logprobs": _response_logprobs(fields),
        **read_max_tokens(fields, "max_output_tokens"),
        **read_template_args(fields, _thinking(fields.inner("reasoning"))),
        **read_format(text.inner("format"), options, nested=False),
        **tool_options(fields, read_tools(fields), read_tool_choice(fields)),
    }
    text.unsupported("verbosity", "medium")
    read_hosting_fields(fields)
    for name in ("previous_response_id", "conversation", "prompt", "background_options", "storage_routing"):
        fields.unsupported(name, why=STATELESS)
    fields.unsupported("background", False, why=STATELESS)
    fields.unsupported("truncation", "disabled")
    fields.unsupported("context_management", [])
    fields.unsupported("max_tool_calls", why="it counts built-in tools, and there are none")
    fields.unsupported("image", why="images are not read")
    fields.unsupported("access_programs")
    fields.inner("stream_options").unsupported("include_obfuscation", False)
    return [messages], options


def _prompts(name: str, value: object) -> list[str | list[int]]:
    def is_prompt(item: object) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(id) is int for id in item))

    prompts = [value] if is_prompt(value) else value
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        checks.refuse(name, value, "a string, a list of token ids, or a list of either")
    return prompts


def _chat_logprobs(fields: Fields) -> int | None:
    top = fields.get("top_logprobs", checks.integer, 0, MAX_LOGPROBS)
    if fields.flag("logprobs"):
        return top or 0
    if top:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    return None


def _response_logprobs(fields: Fields) -> int | None:
    included = fields.get("include", a_list) or []
    if others := [name for name in included if name != _RESPONSE_LOGPROBS]:
        fields.refuse("include", f"may only name {_RESPONSE_LOGPROBS}, not {others[0]!r:.80}", "unsupported_value")
    return fields.get("top_logprobs", checks.integer, 0, MAX_LOGPROBS) or (0 if included else None)


def _thinking(reasoning: Fields) -> object:
    for name in ("summary", "generate_summary"):
        reasoning.unsupported(name, "auto", why="thinking is returned whole")
    reasoning.unsupported("context", "auto")
    reasoning.unsupported("mode", "standard")
    reasoning.unsupported("experimental", {})
    return read_effort(reasoning, "effort")
