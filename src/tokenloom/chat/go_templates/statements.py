"""Translates a Go template's text and actions into the body of a Jinja macro."""

import re
from collections import ChainMap
from collections.abc import Iterable

from tokenloom.chat.go_templates import values
from tokenloom.chat.go_templates.lexer import Action, UntranslatableError, string_value
from tokenloom.chat.go_templates.values import ANY, ROOT, TEXT, Value

_MAX_DEPTH = 40
_BLOCKS = ("if", "with", "range")


def _tag(statement: str) -> str:
    return f"{{% {statement} %}}"


class Translator:
    """Every variable becomes an attribute of the namespace `go`, since a Jinja loop cannot assign to any other.

    With `cuts`, nothing after `.Response` is written while `is_last` is set.
    """

    def __init__(self, pieces: Iterable[str | Action], cuts: bool) -> None:
        self._pieces, self._cuts, self._is_cut = iter(pieces), cuts, False
        self._variables = ChainMap({"$": Value("true", ROOT), ".": Value("true", ROOT)})
        self._count = self._loops = 0
        self._code: list[str] = []

    def translate(self) -> str:
        if end := self._body():
            raise UntranslatableError(f"an {end[0]} that closes nothing")
        return "".join(self._code)

    def _body(self) -> Action | None:
        """Translates up to an `else` or an `end`, and returns that action."""
        for piece in self._pieces:
            if isinstance(piece, str):
                self._write(values.text(piece))
            elif piece[0] in ("else", "end"):
                return piece
            elif piece[0] in _BLOCKS:
                self._block(piece)
            elif piece[0] in ("break", "continue") and self._loops:
                self._code.append(_tag(piece[0]))
            else:
                reaches_response = self._cuts and ".Response" in piece
                names, declares = self._targets(piece, 1)
                value = self._whole(piece)
                if names:
                    self._store(names[0], value, declares)
                else:
                    self._write(value)
                self._is_cut |= reaches_response
        return None

    def _write(self, value: Value) -> None:
        self._code.append(f"{{{{ {values.printed(value)}{' if not is_last' * self._is_cut} }}}}")

    def _block(self, action: Action) -> None:
        if len(self._variables.maps) > _MAX_DEPTH:
            raise UntranslatableError(f"blocks more than {_MAX_DEPTH} deep")
        keyword, outer = action.popleft(), self._variables
        self._variables = outer.new_child()
        names, declares = self._targets(action, 2 if keyword == "range" else 1)
        value = self._whole(action)
        if names or keyword != "if":
            value = self._store("", value)
        if names and keyword != "range":
            self._store(names[0], value, declares)
        self._code.append(_tag(f"if {value.code}"))
        both = self._variables
        self._variables = both.new_child({".": value} if keyword == "with" else {})
        end = self._loop(value, names, declares) if keyword == "range" else self._body()
        self._variables = both
        if end and end.popleft() == "else":
            self._code.append(_tag("else"))
            if end and end[0] in _BLOCKS:  # the two share an end
                self._block(end)
            elif end or list(self._body() or ()) != ["end"]:
                raise UntranslatableError("an else with no end")
        elif end is None or end:
            raise UntranslatableError(f"{keyword} with no end")
        self._code.append(_tag("endif"))
        self._variables = outer

    def _loop(self, collection: Value, names: list[str], declares: bool) -> Action | None:
        item, is_map = Value(f"item{self._loops}", values.item_kind(collection)), collection.kind.startswith("{}")
        self._code.append(_tag(f"for {'key, ' * is_map}{item.code} in {collection.code}{'|items' * is_map}"))
        for name, value in zip(names[::-1], (item, Value("key" if is_map else "loop.index0")), strict=False):
            self._store(name, value, declares)
        self._variables["."] = item
        self._loops += 1
        end = self._body()
        self._loops -= 1
        self._code.append(_tag("endfor"))
        return end

    def _targets(self, action: Action, most: int) -> tuple[list[str], bool]:
        """Takes the variables that an action starts by setting, and says whether it declares them."""
        for count in range(1, most + 1):
            if len(action) > 2 * count and action[2 * count - 1] in (":=", "="):
                *names, operator = (action.popleft() for _ in range(2 * count))
                if not re.fullmatch(r"\$\w+(,\$\w+)?", "".join(names)):
                    raise UntranslatableError(f"{operator} after what is no variable")
                return names[::2], operator == ":="
        return [], False

    def _store(self, name: str, value: Value, declares: bool = True) -> Value:
        kind = ANY if value.kind == TEXT else value.kind  # it may be given a number later
        if declares:
            self._count += 1
            self._variables[name] = Value(f"go.v{self._count}", kind)
        elif (known := self._variable(name)).kind != kind != ANY:
            next(scope for scope in self._variables.maps if name in scope)[name] = Value(known.code, kind)
        self._code.append(_tag(f"set {self._variables[name].code} = {value.code}"))
        return self._variables[name]

    def _variable(self, name: str) -> Value:
        if name not in self._variables:
            raise UntranslatableError(f"the variable {name}, which is not declared")
        return self._variables[name]

    def _whole(self, action: Action) -> Value:
        value = self._pipeline(action, 0)
        if action:
            raise UntranslatableError("a ) that closes nothing")
        return value

    def _pipeline(self, action: Action, depth: int) -> Value:
        """Takes commands up to a closing parenthesis. Each one's value is the last argument of the next."""
        if depth > _MAX_DEPTH:
            raise UntranslatableError(f"parentheses more than {_MAX_DEPTH} deep")
        value = self._command(action, [], depth)
        while action and action[0] == "|":
            action.popleft()
            depth += 1
            value = self._command(action, [value], depth)
        return value

    def _command(self, action: Action, piped: list[Value], depth: int) -> Value:
        is_call = bool(action) and action[0].isidentifier() and action[0] not in ("true", "false")
        function, operands = action.popleft() if is_call else None, []
        while action and action[0][0] not in "|)":
            operands.append(self._operand(action, depth))
        if function and depth <= _MAX_DEPTH:
            return values.call(function, operands + piped)
        if len(operands) != 1 or piped:
            raise UntranslatableError("an action that is neither one value nor a call of a function")
        return operands[0]

    def _operand(self, action: Action, depth: int) -> Value:
        token = action.popleft()
        if token[0] in '"`':
            return values.text(string_value(token))
        if re.fullmatch(r"true|false|-?(0|[1-9]\d{0,9})", token):
            return Value(f"({token})")
        if token == "(":
            value = self._pipeline(action, depth + 1)
            if not action:
                raise UntranslatableError("a ( that is not closed")
            token = action.popleft()
        elif token[0] in "$.":
            value = self._variable(token.partition(".")[0] or ".")
        else:
            return values.call(token, [])
        for name in filter(None, token.split(".")[1:]):
            value = values.field(value, name)
        return value
