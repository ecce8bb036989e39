"""Jinja's sandbox, which keeps a template from Python, with a meter on all that a template can do.

Statements pay for their nodes before they run. Operators, calls and filters pay for the values that they read and make.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox, utils, visitor

from tokenloom.chat.sandbox import costs
from tokenloom.chat.sandbox.budget import CHARACTERS_PER_STEP, ITEM, MAX_BITS, MAX_DEPTH, Budget
from tokenloom.chat.sandbox.errors import RejectedMessagesError, exceeded
from tokenloom.chat.sandbox.idle_loops import end_idle_loops
from tokenloom.chat.sandbox.list_updates import assign_list_updates

_budget: ContextVar[Budget] = ContextVar("budget")

_MAX_DATE_FORMAT = 64
_CALL_STEPS = 4
_OTHER_FILES = (nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)
_BODIES = ("body", "else_")
_DICT_ATTRIBUTES = set(dir(dict))
_STRING_ATTRIBUTES = set(dir(str)) - costs.MISSING_METHODS
# Filters and tests that do not look inside their arguments, and filters that go through a text at the speed of C.
# Any other filter pays a step for each character or item that it is given.
_FREE_FILTERS = {"count", "d", "default", "first", "last", "length"}
_FREE_TESTS = {"boolean", "callable", "defined", "escaped", "false", "float", "integer", "iterable", "mapping", "none"}
_FREE_TESTS |= {"number", "sameas", "sequence", "string", "true", "undefined"}
_FAST_FILTERS = {"capitalize", "e", "escape", "lower", "replace", "safe", "string", "tojson", "trim", "upper"}
# No template can spell these names.
_SPEND, _USE, _SEARCH, _SLICE = "spend steps", "use value", "search value", "use slice"


def _raise_exception(message: str) -> NoReturn:
    raise RejectedMessagesError(f"The chat template rejected the messages: {message!s:.500}")


def clock(fixed: datetime | None = None) -> Callable[[str], str]:
    """Returns a template's `strftime_now`, which tells the `fixed` time or else the real one."""

    def strftime_now(format: str) -> str:
        if len(format) > _MAX_DATE_FORMAT:
            exceeded(f"its date format has more than {_MAX_DATE_FORMAT} characters")
        _budget.get().spend(_MAX_DATE_FORMAT)
        now = fixed or datetime.now()

        def unpadded(field: re.Match[str]) -> str:
            """Windows has no %-d and the like."""
            return now.strftime(f"%{field[1]}").lstrip("0 ") or "0" if field[1] else field[0]

        return now.strftime(re.sub("%%|%-([deHIjmMSy])", unpadded, format))

    return strftime_now


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Transformers' `tojson`. Jinja's own escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Namespace(utils.Namespace):
    """A namespace that does not print its contents: it is the one mutable value, so its size is not tracked."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _apply(name: str, node: nodes.Expr, *args: int) -> nodes.Expr:
    call = nodes.Filter(node, name, [nodes.Const(arg) for arg in args], [], None, None)
    call.set_lineno(node.lineno or 1)
    return call


def _steps(node: nodes.Node) -> int:
    """Counts a node's steps, without the bodies inside it, which pay for themselves."""
    if isinstance(node, nodes.TemplateData):
        return 1 + len(node.data) // CHARACTERS_PER_STEP
    return 1 + sum(map(_steps, node.iter_child_nodes(exclude=_BODIES)))


def _is_short(*sides: nodes.Expr) -> bool:
    return any(isinstance(side, nodes.Const) and len(str(side.value)) <= CHARACTERS_PER_STEP for side in sides)


class _Metering(visitor.NodeTransformer):
    """Adds payments where Jinja would run plain Python without asking the sandbox."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        for field in _BODIES:
            body = getattr(node, field, None)
            if body or (body is not None and field == "body"):
                steps = sum(map(_steps, body)) + (0 if isinstance(node, nodes.If) else _steps(node))
                body.insert(0, nodes.ExprStmt(_apply(_SPEND, nodes.Const(None), steps), lineno=node.lineno))
        match node:
            case nodes.For(test=nodes.Expr() as test):
                node.test = _apply(_SPEND, test, _steps(test))
            case nodes.Output():
                node.nodes = [n if isinstance(n, nodes.TemplateData) else _apply(_USE, n) for n in node.nodes]
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne") as right]) if _is_short(node.expr, right.expr):
                pass  # it reads no more than the constant
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin") as right]) if _is_short(node.expr):
                right.expr = _apply(_SEARCH, right.expr)
            case nodes.Compare():
                node.expr = _apply(_USE, node.expr)
                for operand in node.ops:
                    operand.expr = _apply(_USE, operand.expr)
            case nodes.Pair():
                node.key = _apply(_USE, node.key)
            case nodes.Concat():
                node.nodes = [_apply(_USE, part) for part in node.nodes]
                return _apply(_USE, node)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _apply(_USE, node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _apply(_SLICE, node)
        for field in ("dyn_args", "dyn_kwargs"):
            if unpacked := getattr(node, field, None):
                setattr(node, field, _apply(_USE, unpacked, True))
        return node


# Taking the context keeps Jinja from running a filter while it compiles.
@jinja2.pass_context
def _spend(context: runtime.Context, value: object, steps: int) -> object:
    _budget.get().spend(steps)
    return value


@jinja2.pass_context
def _use(context: runtime.Context, value: Any, unpacked: bool = False) -> object:
    budget = _budget.get()
    if isinstance(value, runtime.LoopContext):  # `x in loop` runs through it
        budget.spend(len(value))
    if unpacked:
        value = _drained(budget, value)
        budget.spend(len(value))
    return budget.use(value)


@jinja2.pass_context
def _search(context: runtime.Context, value: object) -> object:
    """Pays for the right side of `in`. A dict is free: it finds a short key at once, however much it holds."""
    return value if type(value) is dict else _use(context, value)


@jinja2.pass_context
def _slice(context: runtime.Context, value: object) -> object:
    """Pays for a slice. That of a list copies no item, and is no larger than the list."""
    if not isinstance(value, list | tuple):
        return _use(context, value)
    _budget.get().spend(1 + len(value))
    return value


def _small(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        exceeded(f"it uses an integer of more than {MAX_BITS} bits")
    return value


def _paying(budget: Budget, items: Iterable[object]) -> Iterator[object]:
    """Yields an iterator's items, and pays for each as it comes."""
    total = 0
    for item in items:
        total += budget.size(budget.use(item))
        budget.check_size(total)
        yield item


def _drained(budget: Budget, value: object) -> Any:
    """Turns an iterator into a list, since its size is not known until it has run."""
    return list(_paying(budget, value)) if isinstance(value, Iterator) else value


def _run(
    function: Callable[..., Any], cost: costs.Cost | None, args: Iterable[object], kwargs: Mapping[str, object]
) -> Any:
    budget = _budget.get()
    args = [budget.use(_drained(budget, arg)) for arg in args]
    kwargs = {name: budget.use(_drained(budget, arg)) for name, arg in kwargs.items()}
    budget.spend(_CALL_STEPS)
    if cost:
        cost(budget, *args, **kwargs)
    result = function(*args, **kwargs)
    return _paying(budget, result) if isinstance(result, Iterator) else budget.use(_small(result))


def _metered(function: Callable[..., Any], cost: costs.Cost | None, *, fast: bool) -> Callable[..., Any]:
    """Wraps a filter or a test so that it pays for its work."""
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", "")

    @jinja2.pass_context
    def metered(context: runtime.Context, /, *args: Any, **kwargs: Any) -> Any:
        def call(value: object, /, *args: object, **kwargs: object) -> Any:
            if not fast:
                budget = _budget.get()
                budget.spend(len(value) if isinstance(value, str) else budget.size(value) // ITEM)
            first = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}
            return function(*([first[wants]] if wants else []), value, *args, **kwargs)

        return _run(call, cost, args, kwargs)

    return metered


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(sandbox.SandboxedEnvironment.default_binop_table)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_GenerationTag, ext.loopcontrols]
        )
        del self.globals["lipsum"], self.globals["cycler"]
        for name in costs.MISSING_FILTERS:
            del self.filters[name]
        self.globals.update(namespace=_Namespace, raise_exception=_raise_exception, strftime_now=clock())
        self.filters["tojson"] = _to_json
        for name in self.filters.keys() - _FREE_FILTERS:
            self.filters[name] = _metered(self.filters[name], costs.FILTERS.get(name), fast=name in _FAST_FILTERS)
        for name in self.tests.keys() - _FREE_TESTS:
            test: Any = self.tests[name]
            self.tests[name] = _metered(test, costs.TESTS.get(name), fast=True)
        self.filters.update({_SPEND: _spend, _USE: _use, _SEARCH: _search, _SLICE: _slice})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Also bars the attributes of classes, which would lend out unsafe methods, as in `dict.clear(message)`."""
        if isinstance(obj, type | int | float) or (isinstance(obj, str) and attr not in _STRING_ATTRIBUTES):
            return False
        return super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks in a dict first. Jinja finds a key only after the attribute has raised an exception, which is slow."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return super().getitem(obj, _budget.get().use(argument))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        safe = super().wrap_str_format(value)
        if safe is None:
            return None

        def format(*args: object, **kwargs: object) -> str:
            costs.format_method(_budget.get(), value.__self__, *args, **kwargs)
            return safe(*args, **kwargs)

        return format

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        costs.operator(budget, operator, _small(left), _small(right))
        if operator != "+":  # a sum is as large as its parts
            budget.allow(max(budget.size(left), budget.size(right)))
        return budget.use(_small(super().call_binop(context, operator, left, right)))

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget, call = _budget.get(), super().call
        kwargs.pop("_loop_vars", None)  # Jinja adds these for functions that take the context, and none here does
        if isinstance(function, runtime.Macro | runtime.LoopContext):
            return self._call_template(budget, lambda: call(context, function, *args, **kwargs), [*args], kwargs)
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        cost = costs.STRING_METHODS.get(str(name)) if isinstance(owner, str) else None
        if not (isinstance(owner, dict) and name == "get"):
            budget.use(owner)
        return _run(
            lambda *args, **kwargs: call(context, function, *args, **kwargs),
            cost and (lambda budget, *args, **kwargs: cost(budget, owner, *args, **kwargs)),
            args,
            kwargs,
        )

    @staticmethod
    def _call_template(budget: Budget, call: Callable[[], Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a macro or a recursive loop. The arguments are sized together: `varargs` can make them one value."""
        budget.spend(_CALL_STEPS)
        budget.check_size(budget.size([*args, *kwargs.values()]))
        if budget.depth == MAX_DEPTH:
            exceeded(f"its calls nest more than {MAX_DEPTH} deep")
        budget.depth += 1
        try:
            return call()
        finally:
            budget.depth -= 1

    def concat(self, parts: Iterable[str]) -> str:
        """Joins a template's or a macro's output, and stops as soon as it is too large."""
        budget, kept, total = _budget.get(), [], 0
        for part in parts:
            total += len(part)
            budget.check_size(total)
            kept.append(part)
        return budget.use("".join(kept))


def compile_template(source: str) -> jinja2.Template:
    environment = _Environment()
    tree = environment.parse(source)
    if any(isinstance(node, _OTHER_FILES) for node in tree.find_all(nodes.Stmt)):
        raise ValueError("it uses blocks or other files")
    for constant in tree.find_all(nodes.Const):
        _small(constant.value)
    if ".append(" in source:
        assign_list_updates(tree)
    return environment.from_string(_Metering().visit(end_idle_loops(tree)).set_environment(environment))


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    token = _budget.set(Budget(variables.values(), len(variables["messages"])))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)
