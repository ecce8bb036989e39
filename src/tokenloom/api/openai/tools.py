"""Reads `tools` and `tool_choice`, nested as in Chat Completions or flat as in Responses, into plain functions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenloom.api.fields import Fields, a_list, an_object
from tokenloom.api.openai.custom_tools import InputDecoder, InputFormat
from tokenloom.api.unknown_fields import log_once, near_miss
from tokenloom.chat.tools import MAX_TOOLS, Tool, check_tools
from tokenloom.inputs import checks
from tokenloom.results import Completion

_CALLABLE = ("function", "custom")
_DEFAULT_NAMESPACE = "functions"  # where OpenAI's models have the tools that are in no other


class Callee(NamedTuple):
    """A tool as its client knows it. Only a free-form one has an `input` format."""

    name: str
    namespace: str | None = None
    input: InputFormat | None = None


@dataclass(frozen=True, slots=True)
class _AdaptedTool(Tool):
    """A namespaced or free-form tool, which the model sees as a plain function."""

    callee: Callee

    @property
    def schema(self) -> dict[str, Any]:
        return self.callee.input.enforced if self.callee.input else Tool(self.name, self.function, self.strict).schema


class _Offer(NamedTuple):
    function: dict[str, Any]
    callee: Callee


def shown_name(holder: Fields, namespace: str | None = None) -> str:
    """Reads the name of a tool, a call or a choice, and gives it as the model sees it."""
    name, namespace = holder.need("name", checks.text), holder.get("namespace", checks.text) or namespace
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def callee_of(tools: Sequence[Tool], name: str) -> Callee:
    """Finds the client's tool behind the name that a model called."""
    return next((tool.callee for tool in tools if tool.name == name and isinstance(tool, _AdaptedTool)), Callee(name))


def is_cut_short(tools: Sequence[Tool], completion: Completion) -> bool:
    """Whether a limit ended a reply, or a free-form call left its grammar where that was too deep to enforce."""
    for call in completion.tool_calls:
        if (format := callee_of(tools, call.name).input) and not format.allows(InputDecoder().feed(call.arguments)):
            return True
    return completion.finish_reason == "length"


def _unnested(holder: Fields, kind: str) -> Fields:
    return holder.inner(kind) if holder.get(kind) is not None else holder


def _read_callable(tool: Fields, kind: str, namespace: str | None) -> _Offer:
    tool.labels("cache_control", "defer_loading", "async", "strict")
    given = _unnested(tool, kind)
    name, format = shown_name(given, namespace), None
    function: dict[str, Any] = {"name": name, "description": given.get("description", checks.text)}
    if kind == "custom":
        format = InputFormat.read(given.inner("format"), name[:80])
        function |= {"parameters": format.shown, "strict": True}
    else:
        function["parameters"] = given.any_of(("parameters", "input_schema"), an_object)
        function |= {"strict": given.get("strict", checks.boolean), "return": given.get("output_schema", an_object)}
    callee = Callee(given.need("name"), given.get("namespace") or namespace, format)
    return _Offer({key: value for key, value in function.items() if value is not None}, callee)


def _read_namespace(namespace: Fields) -> Iterator[_Offer]:
    """Its description is told once, with its first tool."""
    name, about = namespace.need("name", checks.text), namespace.get("description", checks.text)
    for offer in _read_offers(namespace.each("tools"), name):
        if about:
            offer.function["description"] = f"{name}: {about}\n\n{offer.function.get('description', '')}".rstrip()
            about = None
        yield offer


def _read_offers(tools: Iterable[Fields], namespace: str | None = None) -> Iterator[_Offer]:
    """Leaves out hosted tools, such as web search. Any type that we do not know is one, unless it is misspelt."""
    kinds = (*_CALLABLE, "namespace")
    for tool in tools:
        kind = tool.get("type", checks.text) or "function"
        if kind == "namespace" and namespace is None:
            yield from _read_namespace(tool)
        elif kind in _CALLABLE and "direct" in (tool.get("allowed_callers", a_list) or ["direct"]):
            yield _read_callable(tool, kind, namespace)
        elif kind not in _CALLABLE and near_miss(kind[:80], kinds):
            tool.kind(_CALLABLE if namespace else kinds)
        else:
            tool.ignore()
            log_once(kind, "hosted tool")


def _read_choice(fields: Fields, offers: list[_Offer]) -> tuple[list[_Offer], object]:
    """Returns the tools that may be called, and the option `tool_choice`."""
    if not isinstance(fields.get("tool_choice"), dict):
        mode = fields.get("tool_choice", checks.one_of, ("none", "auto", "required", "any"))
        return offers, "required" if mode == "any" else mode
    choice = fields.inner("tool_choice")
    kind = choice.kind((*_CALLABLE, "allowed_tools"), "function")
    given = _unnested(choice, kind)
    if kind in _CALLABLE:
        return offers, {"type": "function", "function": {"name": _chosen_name(given, offers)}}
    allowed = set()
    for tool in given.each("tools"):
        if (kind := tool.need("type", checks.text)) in _CALLABLE:
            allowed.add(_chosen_name(_unnested(tool, kind), offers))
        elif kind == "namespace":
            namespace = tool.need("name", checks.text)
            allowed |= {offer.function["name"] for offer in offers if offer.callee.namespace == namespace}
        else:
            tool.ignore()
    mode = given.get("mode", checks.one_of, ("auto", "required"))
    return [offer for offer in offers if offer.function["name"] in allowed], mode


def _chosen_name(choice: Fields, offers: Sequence[_Offer]) -> str:
    """A choice may leave out the namespace, if only one tool has that name."""
    name = shown_name(choice)
    found = [offer.function["name"] for offer in offers if name in (offer.function["name"], offer.callee.name)]
    if name not in found and len(found) != 1:
        choice.refuse("name", f"{name!r:.80} is {'in several namespaces' if found else 'not among the tools'}")
    return name if name in found else str(found[0])


def read_tools(fields: Fields, more: Iterable[Fields] = ()) -> dict[str, Any]:
    """Gives the options for tools. `more` are tools that a response's input adds, which may repeat earlier ones."""
    offers, names = list[_Offer](), set[str]()
    for tools, may_repeat in (fields.each("tools"), False), (more, True):
        for offer in _read_offers(tools):
            if not (may_repeat and offer.function["name"] in names):
                offers.append(offer)
                names.add(offer.function["name"])
            if len(offers) > MAX_TOOLS:
                fields.refuse("tools", f"has more than {MAX_TOOLS} functions, which is the limit")
    offers, choice = _read_choice(fields, offers)
    parallel = fields.get("parallel_tool_calls", checks.boolean)
    if not offers:
        if choice not in (None, "none", "auto"):
            fields.refuse("tool_choice", 'must be "none" or "auto" when there are no tools, or only hosted ones')
        return {}
    functions: Sequence[object] = [{"type": "function", "function": offer.function} for offer in offers]
    if any(offer.callee.namespace or offer.callee.input for offer in offers):
        checked = zip(check_tools("tools", functions), offers, strict=True)
        functions = [_AdaptedTool(tool.name, tool.function, tool.strict, offer.callee) for tool, offer in checked]
    return {"tools": functions, "tool_choice": choice, "parallel_tool_calls": parallel}
