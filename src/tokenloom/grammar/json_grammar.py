"""Writes the Lark for a JSON schema's values.

llguidance's own `%json` spells a key, a constant or a pattern's characters in one way only, takes no exponent beside a
bound, and refuses `propertyNames`, `uniqueItems`, `not` and look-aheads. So only `multipleOf` is left to it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from tokenloom.errors import ArgumentError, mention
from tokenloom.grammar import numerals, strings
from tokenloom.grammar.combining import Case, value_schema, values_of
from tokenloom.grammar.errors import MalformedError, TooComplexError, UnenforceableError
from tokenloom.grammar.lark import Lark, counted
from tokenloom.grammar.normal_form import Normaliser
from tokenloom.grammar.strings import Spelling, StringWriter, in_json

# Whitespace around the whole value, as expressions for terminals.
LEADING, TRAILING = r"/[ \t\r\n]{1,16}/ & /[^\n]*(\n[^\n]*){0,4}/", r"/[ \t\r\n]{1,4}/"
# Starts the name of a capture, which ends with the notation's quote in hexadecimal. Without its first part, llguidance
# would not report a capture that equals the one before.
DISTINCT = "__LIST_APPEND:distinct:"
CPU_SECONDS = 10  # for writing one grammar
_MOST_NOT_ASCII = 200  # strings of one enum whose characters may each be escaped or not


class Member(NamedTuple):
    rule: str
    required: bool


class _RefusalError(ArgumentError):
    """A part that cannot be enforced, for which another branch of a choice may stand in."""


def _within_lexer(cases: list[Case]) -> list[Case]:
    """Marks a long enum's strings to be escaped `whole` or not at all, or llguidance runs out of fuel on a mask."""
    foreign = [isinstance(case.get("const"), str) and not case["const"].isascii() for case in cases]
    if sum(foreign) <= _MOST_NOT_ASCII:
        return cases
    return [case | {"whole": True} if marked else case for case, marked in zip(cases, foreign, strict=True)]


class JsonWriter:
    """Writes Lark for a schema's values in JSON, or in a subclass's notation. `name` is what errors call the schema."""

    spelling: Spelling = staticmethod(in_json)
    quote = '"'

    def __init__(self, lark: Lark, name: str, root: Mapping[str, Any]) -> None:
        self.lark, self.normaliser, self._name = lark, Normaliser(root, CPU_SECONDS), name
        self.strings = StringWriter(lark, self.spelling)
        self._rules: dict[str, str] = {}

    @contextmanager
    def at(self, path: str) -> Iterator[None]:
        """Makes the errors of a part of the schema name its field."""
        where = f"{mention(self._name)} cannot be used: " + (f"at {path.removeprefix('.')!r:.200}, " if path else "")
        try:
            yield
        except UnenforceableError as error:
            raise _RefusalError(f"{where}{error}") from None
        except MalformedError as error:
            raise ArgumentError(f"{where}{error}") from None
        except (TooComplexError, RecursionError):
            raise ArgumentError(
                f"{mention(self._name)} cannot be used: its parts go too deep or are too many. Simplify it"
            ) from None

    def has_values(self, part: object, path: str) -> bool:
        with self.at(path):
            try:
                return self.normaliser.has_values(part)
            except MalformedError:
                self._write(part, path)  # raises it again, from the innermost field
                raise

    def value(self, part: object, path: str = "") -> str:
        """Returns the rule for a part of the schema. `path` names its field in errors."""
        if (key := json.dumps(part)) in self._rules or self.has_values(part, path):
            return self._rules.get(key) or self._write(part, path)
        self._refuse_empty(part, path, set())

    def _refuse_empty(self, part: object, path: str, seen: set[str]) -> NoReturn:
        """Raises an error that names the innermost required field that can have no value."""
        with self.at(path):
            if (key := json.dumps(part)) in seen:
                raise MalformedError("a value must hold itself, with no end")
            self.normaliser.why_empty = "no value can fit it"
            for case in self.normaliser.uncached(part)[:1]:
                for inner, step in self.normaliser.needed(case):
                    if not self.normaliser.has_values(inner):
                        self._refuse_empty(inner, path + step, seen | {key})
            raise MalformedError(self.normaliser.why_empty)

    def _write(self, part: object, path: str) -> str:
        if (key := json.dumps(part)) not in self._rules:
            known, self._rules[key] = len(self._rules), self.lark.rule('""')
            try:
                with self.at(path):
                    self.lark.redefine(self._rules[key], self._choice(part, path))
            except _RefusalError:  # the rules written since may lead back to this one
                self._rules = dict(islice(self._rules.items(), known))
                raise
        return self._rules[key]

    def _choice(self, part: object, path: str) -> str:
        """Joins a part's cases as alternatives. It drops those that cannot be enforced, unless only null is left."""
        scalars, rules, refusals, useful = list[str](), list[str](), list[_RefusalError](), False
        for case in _within_lexer(self.normaliser.cases(part)):
            self.normaliser.spend(1)
            try:
                with self.at(path):
                    if "refused" in case:
                        raise UnenforceableError(case["refused"])
                    if not all(self.has_values(inner, path + step) for inner, step in self.normaliser.needed(case)):
                        continue
                    if (scalar := self.scalar(case)) is not None:
                        scalars.append(scalar)
                    else:
                        rules.append(self.compound(case, path))
                useful |= case["type"] != "null"
            except _RefusalError as error:
                if not case["choice"]:
                    raise
                refusals.append(error)
        if refusals and not useful:
            raise refusals[0]
        if not (scalars or rules):
            raise UnenforceableError("no value can fit it")
        return " | ".join([self.lark.terminal(" | ".join(scalars)), *rules] if scalars else rules)

    def scalar(self, case: Case) -> str | None:
        """Returns a terminal's expression for a case, or None if the case needs a rule."""
        if "whole" in case:
            spellings = (json.dumps(case["const"], ensure_ascii=escaped) for escaped in (False, True))
            return " | ".join(json.dumps(each, ensure_ascii=False) for each in spellings)
        if case["type"] == "string":
            return f'"\\"" {self.strings.content(case)} "\\""'
        if case["type"] in ("boolean", "null"):
            return f'"{json.dumps(case["const"])}"'
        if case["type"] in ("integer", "number") and ("const" in case or not case["multiples"]):
            return numerals.number_terminal(self.lark, case)
        return None

    def compound(self, case: Case, path: str) -> str:
        if case["type"] == "array":
            return self._array(case, path)
        return self._object(case, path) if case["type"] == "object" else numerals.multiple_rule(self.lark, case)

    def key(self, case: Case) -> str:
        """Returns Lark for a key and its colon, given a case of type string."""
        return f"{self.lark.terminal(str(self.scalar(case)))} {self.mark(':', True, True)}"

    def declared(self, case: Case) -> Sequence[str]:
        """Returns an object's declared keys, in the order in which they are written."""
        return list(case["properties"])

    def mark(self, mark: str, gap_before: bool, gap_after: bool) -> str:
        """Returns a terminal for a bracket, a comma or a colon, with the whitespace that may stand beside it."""
        gap = f" {self.lark.gap()} "
        return self.lark.terminal(f'{gap * gap_before}"{mark}"{gap * gap_after}'.strip())

    def _enclosed(self, opener: str, inside: str, closer: str, may_be_empty: bool) -> str:
        start = self.mark(opener, False, True)
        full = [f"{start} {inside} {self.mark(closer, True, False)}"] if inside else []
        return " | ".join([*full, *[f"{start} {self.mark(closer, False, False)}"] * may_be_empty])

    def distinct_comma(self) -> str:
        """Returns a comma between items or keys that must differ, captured so that `UniquenessFilter` sees it."""
        comma = self.lark.rule(self.mark(",", True, False), f'[capture="{DISTINCT}{self.quote.encode().hex()}"]')
        return f"{comma} {self.lark.gap()}"

    def _array(self, case: Case, path: str) -> str:
        least, most, comma = case.get("minItems", 0), case.get("maxItems"), self.mark(",", True, True)
        parts, rules = [*case["prefixItems"], case["items"]], []
        for index, part in enumerate(parts[:most]):
            step = f"[{index}]" if index < len(parts) - 1 else "[]"
            if not self.has_values(part, path + step):
                most = index
                break
            rules.append(self.value(part, path + step))
        if case["uniqueItems"] and not case["prefixItems"] and (count := self._count(case["items"])) is not None:
            most = count if most is None else min(most, count)
        if most is not None and most < least:
            raise UnenforceableError(f"no array can have {least} such items")
        if case["uniqueItems"] and most not in (0, 1):
            comma = self.distinct_comma()
        inside = ""
        if len(rules) == len(parts):
            more = counted(
                f"{comma} {rules[-1]}", max(least - len(rules), 0), None if most is None else most - len(rules)
            )
            inside = f"{rules.pop()} {more}"
        for index in reversed(range(len(rules))):
            rest = inside and counted(f"{comma} {inside}", int(index + 1 < least), 1)
            inside = self.lark.rule(f"{rules[index]} {rest}")
        return self._enclosed("[", inside, "]", not least)

    def _count(self, part: object) -> int | None:
        """Counts the values that fit a part, or returns None if that is not plain to see."""
        constants, count = set(), 0
        for case in self.normaliser.cases(part):
            low, high = numerals.limits(case)
            if "const" in case:
                constants.add((isinstance(case["const"], bool), case["const"]))
            elif low is not None and high is not None and (unit := numerals.step(case)):
                count += (high - low) // unit + 1
            else:
                return None
        return count + len(constants)

    def _object(self, case: Case, path: str) -> str:
        members = []
        for name in self.declared(case):
            if self.has_values(part := case["properties"][name], f"{path}.{name}"):
                key = self.key({"type": "string", "const": name})
                members.append(Member(f"{key} {self.value(part, f'{path}.{name}')}", name in case["required"]))
        least, most = case.get("minProperties", 0), case.get("maxProperties")
        inside = self._members(members, self._other_member(case, path), least, most)
        if not inside and least:
            raise UnenforceableError(f"no object can have {least} such keys")
        return self._enclosed("{", inside, "}", not least and not case["required"])

    def _other_member(self, case: Case, path: str) -> str:
        """Returns the rule for a member whose key is not declared, or "" if there can be none."""
        ways = []
        for matched, keys in self._other_keys(case):
            if self.has_values(part := value_schema(case["branch"], None, matched), f"{path}.*"):
                ways.append(f"({' | '.join(map(self.key, keys))}) {self.value(part, f'{path}.*')}")
        return self.lark.rule(" | ".join(ways)) if ways else ""

    def _other_keys(self, case: Case) -> list[tuple[list[str], list[Case]]]:
        """Sorts the undeclared keys by which of the `patternProperties` they match."""

        def narrowed(keys: list[Case], field: str, more: list[str]) -> list[Case]:
            self.normaliser.spend(10)
            changed: Iterator[Case] = (key | {field: [*key[field], *more]} for key in keys)
            return [key for key in changed if strings.allows(key, key.get("const"))]

        groups = [
            (list[str](), narrowed(self.normaliser.keys(case["propertyNames"]), "excluded", [*case["properties"]]))
        ]
        for pattern in dict.fromkeys(each for own in values_of(case["branch"], "patternProperties") for each in own):
            whole, groups = groups, []
            for matched, keys in whole:
                if matching := narrowed(keys, "patterns", [pattern]):
                    groups.append(([*matched, pattern], matching))
                groups.append((matched, narrowed(keys, "excludedPatterns", [pattern]) if matching else keys))
        return [group for group in groups if group[1]]

    def _members(self, members: list[Member], other: str, least: int, most: int | None) -> str:
        """Returns Lark for one member or more. Other keys wait for required ones, or a model might never end."""
        comma = self.distinct_comma() if other and least > 1 else self.mark(",", True, True)
        required = sum(member.required for member in members)
        free_from = max((index for index, member in enumerate(members) if member.required), default=-1)
        if least <= max(required, 1) and (most is None or (not other and most >= len(members))):
            others = f"({comma} {other})*" if other else ""
            first = later = ""
            leading = next((index for index, member in enumerate(members) if member.required), len(members))
            for index, (rule, is_required) in reversed(list(enumerate(members))):
                rule = self.lark.rule(f"{rule} {others if index >= free_from else ''}")
                first = f"{rule} {later}" if is_required or not first else self.lark.rule(f"{rule} {later} | {first}")
                later = f"({comma} {rule}){'' if is_required else '?'} {later}"
                if index <= leading or len(later) > 500:  # llguidance follows a chain of rules on its stack
                    later = self.lark.rule(later)
            if other and not required:
                first = self.lark.rule(" | ".join(filter(None, [first, f"{other} {others} {later}"])))
            return first
        return self._counted_members(members, other, comma, max(least, 1), most)

    def _counted_members(self, members: list[Member], other: str, comma: str, least: int, most: int | None) -> str:
        """Like `_members`, for a bounded number. `rest` has the remaining members' rule, by how many came before."""
        top = min(len(members), least if most is None else most)
        rest = {}
        for count in range(top + 1):
            needed, room = max(least - count, 0), None if most is None else most - count
            if other and count:
                rest[count] = counted(f"{comma} {other}", needed, room)
            elif other and room != 0:
                rest[count] = f"{other} {counted(f'{comma} {other}', needed - 1, room and room - 1)}"
            elif not needed:
                rest[count] = '""'
        for rule, is_required in reversed(members):
            self.normaliser.spend(top)
            after, rest = rest, {}
            for count in range(top + 1):
                following = after.get(min(count + 1, top) if most is None else count + 1)
                ways = [f"{comma if count else ''} {rule} {following}"] if following else []
                if ways := ways + ([after[count]] if count in after and not is_required else []):
                    rest[count] = self.lark.rule(" | ".join(ways))
        return rest.get(0, "")
