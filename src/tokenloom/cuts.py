"""Replies that a limit cut short, as the commands report them."""

from collections.abc import Mapping
from typing import Any

from tokenloom.results import Completion, ModelInfo
from tokenloom.tools import check_choice


def describe_cut(completion: Completion, info: ModelInfo) -> str:
    """A clause that names the limit that cut the reply."""
    if completion.cut_by == "max_tokens":
        return f"it reached max-tokens ({completion.usage.completion_tokens})"
    if completion.cut_by == "cache_bytes":
        return f"the cache ({info.usable_context_length} tokens) is full. Raise --cache-bytes"
    return f"the context window ({info.context_length} tokens) is full"


def is_broken_off(completion: Completion, options: Mapping[str, Any]) -> bool:
    """Whether a limit cut a reply that is of no use unless it is whole: one under a constraint, or a tool call."""
    constrained = any(options.get(name) is not None for name in ("json_schema", "regex", "grammar"))
    must_call = check_choice("tool_choice", options.get("tool_choice") or "auto").mode not in ("auto", "none")
    return completion.cut_by is not None and (constrained or must_call or bool(completion.tool_calls))
