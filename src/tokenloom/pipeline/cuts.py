"""Recognises replies that a limit cut short, and words the reason for the commands."""

import json
from collections.abc import Mapping
from typing import Any

from tokenloom.chat.tools import check_choice
from tokenloom.results import Completion, ModelInfo


def describe_cut(completion: Completion, info: ModelInfo) -> str:
    """Returns a clause that names the limit that cut the reply."""
    if completion.cut_by is None:
        return f"it reached the stop string {completion.stopped_by!r:.80}"
    if completion.cut_by == "max_tokens":
        return f"it reached max-tokens ({completion.usage.completion_tokens})"
    if completion.cut_by == "cache_bytes":
        return f"the cache ({info.usable_context_length} tokens) is full. Raise --cache-bytes"
    return f"the context window ({info.context_length} tokens) is full"


def is_broken_off(completion: Completion, options: Mapping[str, Any]) -> bool:
    """Whether a limit cut a reply that is of no use unless it is whole: one under a constraint, or a tool call.

    A stop string counts only if it leaves JSON unfinished: under a regex or a grammar it may be the end that was meant.
    """
    if isinstance(completion.stopped_by, str):
        texts = [call.arguments for call in completion.tool_calls]
        return not all(map(_is_json, texts or [completion.text] * (options.get("json_schema") is not None)))
    constrained = any(options.get(name) is not None for name in ("json_schema", "regex", "grammar"))
    must_call = check_choice("tool_choice", options.get("tool_choice") or "auto").mode not in ("auto", "none")
    return completion.cut_by is not None and (constrained or must_call or bool(completion.tool_calls))


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)  # Python refuses an integer of thousands of digits
    except (ValueError, RecursionError):
        return False
    return True
