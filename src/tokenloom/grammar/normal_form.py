"""Brings any part of a JSON schema into disjunctive normal form: simple schemas, or cases, of which a value fits one.

A case has one `type`, and no references, choices or conditions. Its subschemas are normalised when they are reached, so
a recursive schema is no trouble. Beside the usual limits, it may have:

- `const`, for a scalar
- for a string, `patterns` (formats among them), `excludedPatterns` and `excluded` values
- for a number, `multiples`
- `refused`: why it cannot be enforced
- `branch`: the schemas that it came from
- `choice`: true if it is one branch of an `anyOf` or a `oneOf`
"""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any

from tokenloom.grammar import combining, numerals, strings
from tokenloom.grammar.combining import BOUNDS, CHOICE, VALUES, Branch, Case, all_of, values_of
from tokenloom.grammar.errors import MalformedError, TooComplexError, UnenforceableError
from tokenloom.grammar.keywords import checked
from tokenloom.grammar.negation import EXCLUDED, REFUSED, TYPES, conditions, violations
from tokenloom.grammar.subschemas import resolve, with_pointers

MAX_STEPS = 200_000


def _identity(value: object) -> object:
    """Returns a key that is equal for the scalars that JSON Schema takes as equal: 1 and 1.0, but not true."""
    return isinstance(value, bool), value


def _spelt_out(value: Any) -> dict[str, Any]:
    """Returns a schema that only this array or object fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    members = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}


class Normaliser:
    """Finds the cases of `root` and of its parts. `why_empty` says why a case was last found to have no value."""

    def __init__(self, root: Mapping[str, Any], cpu_seconds: float = math.inf) -> None:
        self._deadline = time.thread_time() + cpu_seconds
        self._root, self._plain_root, self._steps = root, with_pointers(root), 0
        self._cases: dict[str, list[Case]] = {}
        self._with_values: set[str] = set()
        self._open: set[int] = set()  # the targets of references that are being followed
        self._asking: set[str] = set()
        self._peeking = False
        self.why_empty = "no reply can fit it"

    def cases(self, part: object) -> list[Case]:
        if (key := json.dumps(part)) not in self._cases:
            self._cases[key] = self.uncached(part)
        return self._cases[key]

    def has_values(self, part: object) -> bool:
        """Whether any value fits a part. A value is finite, so one that must hold itself does not count."""
        if (key := json.dumps(part)) in self._with_values or key in self._asking:
            return key in self._with_values
        self.spend(1)
        self._asking.add(key)
        try:
            if any(all(self.has_values(inner) for inner, _ in self.needed(case)) for case in self.cases(part)):
                self._with_values.add(key)
        finally:
            self._asking.remove(key)
        return key in self._with_values

    def needed(self, case: Case) -> list[tuple[object, str]]:
        """Returns the parts that every value of a case holds, each with its step in a field's path."""
        if case["type"] == "array":
            parts = [*((part, f"[{index}]") for index, part in enumerate(case["prefixItems"])), (case["items"], "[]")]
            return parts[: case.get("minItems", 0)]
        return [(case["properties"][name], f".{name}") for name in case.get("required", ())]

    def keys(self, names: object) -> list[Case]:
        """Returns the cases of a `propertyNames` schema."""
        cases = self.uncached(all_of([names, {"type": "string"}]))
        if refusals := values_of(cases, "refused"):
            raise UnenforceableError(refusals[0])
        return cases

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS or time.thread_time() > self._deadline:
            raise TooComplexError

    def _target(self, reference: str) -> object:
        if (target := resolve(self._plain_root, reference)) is None:
            raise MalformedError(f"the reference {reference!r:.80} leads nowhere in this schema")
        return target

    def _branches(self, part: object) -> list[Branch]:
        """Expands a part's choices. Keys are declared in the order of `properties` and keywords that hold others."""
        if isinstance(part, bool):
            return [()] * part
        schema = checked(self._plain_root if part is self._root else part)
        branches: list[Branch] = [()] if "properties" in schema else [(schema,)]
        for key in schema:
            for factor in [[(schema,)]] if key == "properties" else self._factors(key, schema):
                self.spend(len(branches) * len(factor))
                branches = [first + second for first in branches for second in factor]
        return branches

    def _factors(self, key: str, schema: dict[str, Any]) -> list[list[Branch]]:
        """Returns what one keyword asks, as lists of branches: a value must fit a branch from each list."""
        value = schema[key]
        if key == "$ref":
            if id(target := self._target(value)) in self._open:
                return [[]]
            self._open.add(id(target))
            try:
                return [self._branches(target)]
            finally:
                self._open.remove(id(target))
        if key in ("const", "enum"):
            values = [value] if key == "const" else value
            nested = [(checked(_spelt_out(each)),) for each in values if isinstance(each, list | dict)]
            return [[({VALUES: [each for each in values if not isinstance(each, list | dict)]},), *nested]]
        if key == "not" and (self._peeking or isinstance(value, bool)):
            return [self._branches(value is not True)]
        if key in ("anyOf", "oneOf", "not"):
            parts = violations(checked(value), self._target) if key == "not" else self._choices(key, schema)
            return [[(*branch, CHOICE) for part in parts for branch in self._branches(part)]]
        if key in ("$dynamicRef", "$recursiveRef"):
            return [[({REFUSED: f"{key!r} cannot be enforced"},)]]
        return [self._branches(part) for part in (value if key == "allOf" else conditions(key, schema))]

    def _choices(self, key: str, schema: dict[str, Any]) -> list[Any]:
        """Returns the parts of an `anyOf`, or those of a `oneOf` changed so that no value fits two."""
        parts = schema[key]
        if self._peeking or (
            key == "anyOf" and "discriminator" not in schema and not all(map(_has_default_tag, parts))
        ):
            return list(parts)
        shared = {name: schema[name] for name in ("type", "required") if name in schema}
        cases = [self.uncached(all_of([part, shared])) for part in parts]
        if (tag := self._tag(cases, schema.get("discriminator"))) is not None:
            return [{"allOf": [part, {"required": [tag]}]} for part in parts]
        if key == "anyOf" or _are_distinct_constants(cases):
            return list(parts)
        others: list[list[Any]] = [[] for _ in parts]
        for first, second in combinations(range(len(parts)), 2):
            if self._may_overlap(cases[first], cases[second]):
                others[first].append({"not": parts[second]})
                others[second].append({"not": parts[first]})
        return [{"allOf": [part, *rest]} for part, rest in zip(parts, others, strict=True)]

    def _may_overlap(self, first: list[Case], second: list[Case]) -> bool:
        """Whether a value might fit a case from each list, looking no deeper than their required keys."""
        self.spend(len(first) * len(second))
        both = (case for a in first for b in second for case in self._typed(a["branch"] + b["branch"]))
        return any(all(self._peek(case["properties"][name]) for name in case.get("required", ())) for case in both)

    def _peek(self, part: object) -> list[Case]:
        """Returns cases that allow at least a part's values. Safe where the part holds the choice being expanded."""
        following, self._open, self._peeking = self._open, set(), True
        try:
            return self.uncached(part)
        finally:
            self._open, self._peeking = following, False

    def uncached(self, part: object) -> list[Case]:
        return [case for branch in self._branches(part) for case in self._typed(branch)]

    def _tag(self, cases: list[list[Case]], discriminator: object) -> str | None:
        """Finds the key whose constant value tells objects apart. Validators need it even where it has a default."""
        every = [case for own in cases for case in own]
        if not every or any(case["type"] != "object" for case in every):
            return None
        named = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        for name in sorted(every[0]["properties"], key=lambda name: name != named):
            parts = [[case["properties"].get(name, True) for case in own] for own in cases]
            if _are_distinct_constants([[case for part in own for case in self._peek(part)] for own in parts]):
                return str(name)
        return None

    def _typed(self, branch: Branch) -> Iterator[Case]:
        """Yields a branch's cases: one for each type, or for each constant, that its limits leave."""
        self.spend(1)
        stated = [schema["type"] for schema in branch if "type" in schema]
        kinds = [kind for kind in TYPES if all(kind in each for each in stated)]
        if "number" not in kinds and all({"integer", "number"} & set(each) for each in stated):
            kinds.append("integer")
        listed = [{_identity(value): value for value in each} for each in values_of(branch, VALUES)]
        excluded = [value for each in values_of(branch, EXCLUDED) for value in each]
        values = [value for key, value in listed[0].items() if all(key in each for each in listed)] if listed else None
        for kind in kinds:
            own = combining.of_type(kind, [None, True, False] if values is None else values)
            unwanted = combining.of_type(kind, excluded)
            if values is not None and not own:
                continue
            case = combining.combined(kind, branch, unwanted)
            try:
                if values is not None or kind in ("boolean", "null"):
                    for value in own:
                        self.spend(1)
                        yield from () if value in unwanted else combining.constant(case, value, bool(stated))
                elif kind in ("integer", "number"):
                    yield from self._within_bounds(combining.around(case, unwanted))
                else:
                    yield from self._within_bounds([self._with_members(case) if kind == "object" else case])
            except UnenforceableError as error:
                yield case | {"refused": str(error), "required": []}

    def _within_bounds(self, cases: Iterable[Case]) -> Iterator[Case]:
        for case in cases:
            kind = "number" if case["type"] == "integer" else case["type"]
            if kind in ("string", "number"):
                possible = (strings if kind == "string" else numerals).allows(case)
            else:
                least, most = BOUNDS[kind]
                possible = most not in case or max(case.get(least, 0), len(case.get("required", ()))) <= case[most]
            if possible:
                yield case
            elif limits := [f"{key} {case[key]}" for key in BOUNDS[kind] if key in case]:
                self.why_empty = f"no {kind} fits it, with {' and '.join(limits)}"

    def _with_members(self, case: Case) -> Case:
        """Adds the schema of each declared key. A key that is only required is declared after the others."""
        scopes, names = case["branch"], case["propertyNames"]
        patterns = [pattern for each in values_of(scopes, "patternProperties") for pattern in each]
        keys = None if names is True else self.keys(names)
        properties = {}
        for name in dict.fromkeys(
            [*(name for each in values_of(scopes, "properties") for name in each), *case["required"]]
        ):
            self.spend(len(patterns))
            matched = [pattern for pattern in patterns if strings.allows({"patterns": [pattern]}, name)]
            fits = keys is None or any(each.get("const", name) == name and strings.allows(each, name) for each in keys)
            properties[name] = fits and combining.value_schema(scopes, name, matched)
        return case | {"properties": properties}


def _has_default_tag(part: Any) -> bool:
    """Whether a schema looks like a member of zod 3's discriminated union, which is written as a plain `anyOf`."""
    members = part.get("properties") if isinstance(part, dict) and part.get("additionalProperties") is False else None
    fields = members.values() if isinstance(members, dict) else ()
    return any(isinstance(field, dict) and {"const", "default"} <= field.keys() for field in fields)


def _are_distinct_constants(groups: list[list[Case]]) -> bool:
    if not all("const" in case for group in groups for case in group):
        return False
    values = [{_identity(case["const"]) for case in group} for group in groups]
    return sum(map(len, values)) == len(set().union(*values))
