"""Grammars for a call's arguments, whose keys may come in any order.

A model that names an argument early must not lose those that the schema lists before it.
"""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, TypeAlias

from tokenloom.chat.tools import MAX_TOOLS
from tokenloom.grammar.combining import Case
from tokenloom.grammar.json_grammar import JsonWriter, Member
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.ranges import Ranges, characters, clipped, either, literal_regex
from tokenloom.grammar.strings import StringWriter, bare, in_json

_BITS = 64  # in the parameter of one of llguidance's rules

WriterFactory: TypeAlias = Callable[[Lark, str, Mapping[str, Any]], JsonWriter]  # takes what `JsonWriter` does


class AnyOrderWriter(JsonWriter):
    """Lets keys come in any order. A rule's parameter has a bit for each key written so far, the required ones first.

    Optional keys beyond the bits may repeat. Keys keep the schema's order if their number is bounded, or if more are
    required than there are bits.
    """

    def _members(self, members: list[Member], other: str, least: int, most: int | None) -> str:
        required = sum(member.required for member in members)
        if len(members) < 2 or required > _BITS or least > max(required, 1) or most is not None:
            return super()._members(members, other, least, most)
        rules = [self.lark.rule(member.rule) for member in sorted(members, key=lambda member: not member.required)]
        comma, rest = self.mark(",", True, True), f"r{len(self.lark.lines)}"
        complete = f"%if is_ones([0:{required}])" if required else ""
        later = [f"{comma} {rule} {rest}::set_bit({i}) %if bit_clear({i})" for i, rule in enumerate(rules[:_BITS])]
        later += [f"{comma} {rule} {rest}::_" for rule in rules[_BITS:]]
        first = [f"{rule} {rest}::{1 << i if i < _BITS else 0:#x}" for i, rule in enumerate(rules)]
        if other:  # it waits for the required keys, or a model could add others and never end
            later.append(f"{comma} {other} {rest}::_ {complete}")
            first += [] if required else [f"{other} {rest}::0x0"]
        self.lark.rule(" | ".join([f'"" {complete}', *later]), "::_")
        return self.lark.rule(" | ".join(first))


class BareWriter(AnyOrderWriter):
    """Writes grammars for notations whose strings have no escapes. They also take Python's True, False and None."""

    spelling = staticmethod(bare)

    def scalar(self, case: Case) -> str | None:
        if case["type"] in ("boolean", "null"):
            return f'{super().scalar(case)} | "{case["const"]}"'
        return None if case["type"] == "string" else super().scalar(case)

    def text(self, case: Case, end: str) -> str:
        """Returns a terminal for a string that does not hold `end`, the marker at which a reader would end it."""
        return self.lark.terminal(f"({self.strings.content(case)}) & {self.lark.text_without(end)}")


def _in_python(quote: str, ranges: Ranges, dictated: bool) -> str:
    """Returns a regex for one of the characters between two of `quote`: as in JSON, or as Python or LFM2 has it."""
    more = {"'": ["\\'"] + ["'"] * (quote != "'"), '"': ['"'] * (quote != '"'), "\n": ["\n"], "\t": ["\t"]}
    ways = [literal_regex(way) for each, listed in more.items() if clipped(ranges, ord(each), 1) for way in listed]
    as_in_json = characters(ranges, [(ord("'"),) * 2])
    return either([*([in_json(as_in_json, dictated)] if as_in_json else []), *ways])


class PythonWriter(AnyOrderWriter):
    """Writes grammars for values in JSON or Python. Items that must differ are JSON, since they are compared so."""

    def __init__(self, lark: Lark, name: str, root: Mapping[str, Any]) -> None:
        super().__init__(lark, name, root)
        self._json = AnyOrderWriter(lark, name, root)
        self._quoted = {json.dumps(quote): StringWriter(lark, partial(_in_python, quote)) for quote in "\"'"}

    def scalar(self, case: Case) -> str | None:
        if case["type"] in ("boolean", "null"):
            return f'{super().scalar(case)} | "{case["const"]}"'
        if case["type"] != "string" or "whole" in case:
            return super().scalar(case)
        return " | ".join(f"{quote} {writer.content(case)} {quote}" for quote, writer in self._quoted.items())

    def compound(self, case: Case, path: str) -> str:
        must_differ = case.get("uniqueItems") or case.get("minProperties", 0) > 1
        return self._json.compound(case, path) if must_differ else super().compound(case, path)


@lru_cache(MAX_TOOLS)  # with fewer, a request's last tools would evict its first, and every look-up would miss
def json_arguments_grammar(name: str, schema_text: str) -> str:
    """Returns the Lark grammar for arguments in JSON. `name` is what errors call the schema."""
    lark, schema = Lark(), json.loads(schema_text)
    return lark.grammar(AnyOrderWriter(lark, name, schema).value(schema))
