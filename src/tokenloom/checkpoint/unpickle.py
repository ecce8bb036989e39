"""Reads the pickles inside PyTorch files, without Python's unpickler.

It knows the few opcodes that a state dict needs. A global is looked up in the caller's list and never imported, and
only what is on that list can be called. Work and memory are bounded by the pickle's real length.
"""

import pickletools
from collections.abc import Callable, Mapping
from typing import IO, Any

MAX_OPCODES = 2_000_000  # a tensor takes about 30

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    "BININT",
    "BININT1",
    "BININT2",
    "LONG1",
    "BINFLOAT",
    "BINUNICODE",
    "SHORT_BINUNICODE",
    "BINSTRING",
    "SHORT_BINSTRING",
}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class RefusedPickleError(Exception):
    pass


class _Unpickler:
    def __init__(self, allowed: Mapping[str, object], persistent: Callable[[Any], object]) -> None:
        self.allowed = allowed
        self.persistent = persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int | None) -> list[Any]:
        """Pops the top `count` values, or those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError("the stack is empty")
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def find(self, module: object, name: object) -> object:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a name is not text")
        if f"{module}.{name}" not in self.allowed:
            raise RefusedPickleError(f"names {f'{module}.{name}'[:200]!r}")
        return self.allowed[f"{module}.{name}"]

    def run(self, op: str, argument: Any) -> None:
        stack = self.stack
        if op in _LITERALS or op in _CONSTANTS:
            stack.append(_CONSTANTS.get(op, argument))
        elif op in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET"):
            stack.append(self.memo[argument])
        elif op == "MARK":
            self.marks.append(len(stack))
        elif op in _TUPLES or op == "TUPLE":
            stack.append(tuple(self.take(_TUPLES.get(op))))
        elif op in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if op == "EMPTY_DICT" else [])
        elif op in ("APPEND", "APPENDS"):
            values = self.take(1 if op == "APPEND" else None)
            list.extend(stack[-1], values)
        elif op in ("SETITEM", "SETITEMS"):
            values = self.take(2 if op == "SETITEM" else None)
            if not all(isinstance(key, str | int) for key in values[::2]):  # hashing anything else can be unbounded
                raise TypeError("a key is not text")
            dict.update(stack[-1], zip(values[::2], values[1::2], strict=True))
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(self.find(*(argument.split(" ", 1) if op == "GLOBAL" else self.take(2))))
        elif op == "REDUCE":
            function, arguments = self.take(2)
            if not isinstance(arguments, tuple) or len(arguments) > 8:
                raise TypeError("bad arguments")
            stack.append(function(*arguments))
        elif op == "BINPERSID":
            stack.append(self.persistent(stack.pop()))
        elif op == "BUILD":
            stack.pop()  # attributes, such as a state dict's _metadata
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise RefusedPickleError(f"uses the opcode {op}")


def unpickle(stream: IO[bytes], allowed: Mapping[str, object], persistent: Callable[[Any], object]) -> Any:
    """Reads one pickle. Damage raises ValueError, LookupError or TypeError."""
    unpickler = _Unpickler(allowed, persistent)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_OPCODES:
            raise RefusedPickleError(f"has more than {MAX_OPCODES} opcodes")
        unpickler.run(opcode.name, argument)
    return unpickler.stack.pop()
