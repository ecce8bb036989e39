"""Writes a GBNF grammar in Lark, with the same language.

GBNF matches characters. llguidance first cuts text into lexemes, taking the longest and never going back, so a lexeme
that can swallow the start of the next loses replies. Single characters are always safe, but make every mask slow. So
each part with no recursion starts as one lexeme, and those that could swallow are split until none can.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from tokenloom.grammar.errors import TooComplexError
from tokenloom.grammar.gbnf import Concatenation, Node, Reference, references
from tokenloom.grammar.syntax import Alternation, CharacterSet, Repeat

_MOST_STEPS = 500_000  # of the search. Past them, every lexeme is a character
_NOT_ASCII = 0x80  # the lexer reads bytes, and the other characters share their first


@dataclass(frozen=True, eq=False)
class _Lexeme(Concatenation):
    """One occurrence of an item that is matched as a single lexeme."""


@dataclass(frozen=True, eq=False)
class _Step:
    characters: CharacterSet
    lexeme: _Lexeme
    after: Hashable


def to_lark(rules: Mapping[str, Node]) -> str:
    flat = _flat_rules(rules)
    outer = {name: _wrapped(body, flat) for name, body in rules.items() if name == "root" or name not in flat}
    search = _Search(rules)
    try:
        while "root" not in flat and (greedy := search.swallowers(outer)):
            outer = {name: _split(body, greedy, rules) for name, body in outer.items()}
    except (TooComplexError, RecursionError):
        outer = dict(rules)
    return _Writer(rules).grammar(outer, flat)


def _flat_rules(rules: Mapping[str, Node]) -> set[str]:
    """Returns the names of the rules from which no recursion can be reached."""
    waiting, users = {name: set(references(body)) for name, body in rules.items()}, defaultdict(list)
    for name, needed in waiting.items():
        for each in needed:
            users[each].append(name)
    flat = [name for name, needed in waiting.items() if not needed]
    for name in flat:
        for user in users[name]:
            waiting[user].remove(name)
            flat += [] if waiting[user] else [user]
    return set(flat)


def _wrapped(node: Node, flat: set[str]) -> Node:
    def is_flat(item: Node) -> bool:
        return flat.issuperset(references(item))

    if is_flat(node):
        return _Lexeme((node,))
    if not isinstance(node, Concatenation | Alternation):
        return replace(node, item=_wrapped(node.item, flat)) if isinstance(node, Repeat) else node
    runs = [[type(node)(tuple(run))] if joined else list(run) for joined, run in groupby(node.items, is_flat)]
    return type(node)(tuple(_wrapped(item, flat) for run in runs for item in run))


def _split(node: Node, greedy: set[int], rules: Mapping[str, Node]) -> Node:
    if isinstance(node, _Lexeme):
        return _parts(node, rules) if id(node) in greedy else node
    if isinstance(node, Concatenation | Alternation):
        return type(node)(tuple(_split(item, greedy, rules) for item in node.items))
    return replace(node, item=_split(node.item, greedy, rules)) if isinstance(node, Repeat) else node


def _parts(node: Node, rules: Mapping[str, Node]) -> Node:
    if isinstance(node, Reference):
        return _parts(rules[node.name], rules)
    if isinstance(node, Repeat):
        return replace(node, item=_Lexeme((node.item,)))
    assert not isinstance(node, CharacterSet)
    if len(node.items) == 1:
        return _parts(node.items[0], rules)
    return type(node)(tuple(_Lexeme((item,)) for item in node.items))


class _Search:
    """Walks an automaton that allows at least the grammar's texts: it forgets counts, and who called a rule."""

    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._rules = rules
        self._steps = 0
        self._edges: dict[Hashable, list[Hashable]] = {}
        self._ends: set[Hashable] = set()  # of lexemes

    def swallowers(self, outer: Mapping[str, Node]) -> set[int]:
        """Returns the ids of lexemes that can go on with a character with which the next could start."""
        self._edges, self._ends = defaultdict(list), set()
        for name, body in outer.items():
            self._edges[name].append(self._link(body, (name, "end"), None))
        self._edges[None].append("root")
        self._ends.add(None)
        found, states = set[int](), [frozenset[Hashable]([None])]
        seen = set(states)
        for state in states:
            inside = self._reach(state, self._ends)
            for going_on, starting in self._by_character(inside, self._reach(inside & self._ends, set())):
                found.update(id(step.lexeme) for step in going_on if starting)
                if (following := frozenset(step.after for step in going_on + starting)) not in seen:
                    seen.add(following)
                    states.append(following)
        return found

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooComplexError

    def _fork(self, targets: Iterable[Hashable]) -> Hashable:
        self._edges[place := object()] = list(targets)
        return place

    def _link(self, node: Node, after: Hashable, lexeme: _Lexeme | None) -> Hashable:
        """Adds a node to the automaton, and returns the state from which it leads to `after`."""
        self._spend(1)
        match node:
            case _Lexeme():
                self._ends.add(end := self._fork([after]))
                return self._link(node.items[0], end, node)
            case CharacterSet():
                assert lexeme
                return _Step(node, lexeme, after)
            case Concatenation():
                for item in reversed(node.items):
                    after = self._link(item, after, lexeme)
                return after
            case Alternation():
                return self._fork(self._link(item, after, lexeme) for item in node.items)
            case Repeat():
                again = self._fork([after])
                self._edges[again].append(body := self._link(node.item, after if node.most == 1 else again, lexeme))
                return body if node.least else again
            case Reference() if lexeme:
                return self._link(self._rules[node.name], after, lexeme)
            case Reference():
                self._edges[node.name, "end"].append(after)
                return node.name

    def _reach(self, places: Iterable[Hashable], stops: set[Hashable]) -> set[Hashable]:
        """Returns the states that `places` lead to without reading a character or passing one of `stops`."""
        queue = list(places)
        reached = set(queue)
        for place in queue:
            fresh = [] if place in stops else [each for each in self._edges.get(place, ()) if each not in reached]
            reached.update(fresh)
            queue += fresh
        self._spend(len(queue))
        return reached

    def _by_character(self, *groups: set[Hashable]) -> Iterator[tuple[list[_Step], ...]]:
        """Yields, for each range of characters that are treated alike, each group's steps that read them."""
        spans = [
            (min(low, _NOT_ASCII), min(high, _NOT_ASCII) + 1, index, step)
            for index, group in enumerate(groups)
            for step in group
            if isinstance(step, _Step)
            for low, high in step.characters.ranges
        ]
        points = sorted({point for span in spans for point in span[:2]})
        rank = {point: index for index, point in enumerate(points)}
        readers = [tuple(list[_Step]() for _ in groups) for _ in points]
        for low, end, index, step in spans:
            self._spend(rank[end] - rank[low])
            for each in readers[rank[low] : rank[end]]:
                each[index].append(step)
        return filter(any, readers)


class _Writer:
    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._rules = rules
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._lexemes: dict[str, str] = {}

    def grammar(self, outer: Mapping[str, Node], flat: set[str]) -> str:
        lines = [f"start: {self._text(Reference('root'), False)}"]
        lines += [f"r{self._numbers[name]}: {self._text(body, False)}" for name, body in outer.items()]
        lines += [f"T{self._numbers[name]}: {self._text(self._rules[name], True)}" for name in sorted(flat - {"root"})]
        return "\n".join(lines + [f"{name}: {text}" for text, name in self._lexemes.items()])

    def _text(self, node: Node, joined: bool) -> str:
        """Returns the Lark for a node. `joined` says that it lies inside a lexeme."""
        match node:
            case _Lexeme():
                return self._lexemes.setdefault(self._text(node.items[0], True), f"L{len(self._lexemes)}")
            case CharacterSet():
                ranges = (rf"\x{{{low:x}}}" + (rf"-\x{{{high:x}}}" if low < high else "") for low, high in node.ranges)
                return json.dumps(word) if (word := _word([node])) else f"/[{''.join(ranges)}]/"
            case Concatenation() if joined and (word := _word(node.items)):
                return json.dumps(word)
            case Concatenation():
                return " ".join(self._text(item, joined) for item in node.items) or '""'
            case Alternation():
                return f"({' | '.join(self._text(item, joined) for item in node.items)})"
            case Repeat() if node.most == 0:
                return '""'
            case Repeat():
                return f"({self._text(node.item, joined)}){{{node.least},{node.most or ''}}}"
            case Reference():
                return f"{'T' if joined else 'r'}{self._numbers[node.name]}"


def _word(items: Iterable[Node]) -> str | None:
    """Returns the text that the items spell, if each is one printable ASCII character."""
    ranges = [item.ranges[0] if isinstance(item, CharacterSet) and len(item.ranges) == 1 else (0, 0) for item in items]
    return "".join(chr(low) for low, _ in ranges) if all(0x20 <= low == high < 0x7F for low, high in ranges) else None
