"""Tools and calls for the APIs that carry a call's arguments as a JSON object, and not as its text."""

from collections.abc import Mapping
from typing import Any

from tokenloom.api.fields import Fields, an_object
from tokenloom.chat.call_text import as_json
from tokenloom.chat.conversation import Call
from tokenloom.inputs import checks
from tokenloom.results import ToolCall


def function_tool(name: str, description: str | None, parameters: object, strict: bool | None) -> dict[str, Any]:
    """Gives one of the `tools` option's functions. A template shows its keys in this order, from any API."""
    return {"name": name, "description": description, "parameters": parameters, "strict": strict}


def read_call(holder: Fields, arguments: str, id: str | None) -> Call:
    """Reads an earlier call from `holder`'s `name`, and from its field that is called `arguments`."""
    return Call.from_text(holder.need("name", checks.text), as_json(holder.get(arguments, an_object) or {}), id)


def arguments_of(call: ToolCall) -> Mapping[str, Any] | None:
    """Parses the arguments of a call that the model made. None if they were cut off, or are no object."""
    return Call.from_text(call.name, call.arguments, call.id).arguments if call.arguments else None
