"""Lark terminals for the strings that a schema allows, however their characters are escaped."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from string import ascii_letters, digits
from typing import Any, TypeAlias

from tokenloom.errors import ArgumentError
from tokenloom.grammar.cost_check import SHORT, check_cost
from tokenloom.grammar.errors import UnenforceableError
from tokenloom.grammar.formats import FORMATS
from tokenloom.grammar.lark import Lark, byte_matcher, counted
from tokenloom.grammar.patterns import ANYTHING, Anchor, LookAhead, Node, parse
from tokenloom.grammar.ranges import Ranges, characters, class_regex, clipped, digits_regex, either, literal_regex
from tokenloom.grammar.syntax import Alternation, CharacterSet, Repeat

# Gives the regex for one of some characters. Its second argument says that the schema chose them, and not the model.
Spelling: TypeAlias = Callable[[Ranges, bool], str]

_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_ALWAYS_ESCAPED = [(0, 0x1F), (ord('"'),) * 2, (ord("\\"),) * 2]
_PLANE, _HALF = 0x10000, 0x400  # a pair of surrogates holds ten bits in each
# No JSON writer escapes these. Where a schema dictates them, a model that wanted another word would take the backslash
# and lose its way: with keys that the prompt did not name, SmolLM2-360M got 49 of 76 fields right instead of 68.
_NEVER_ESCAPED = characters((ord(each),) * 2 for each in f"{ascii_letters}{digits} _-.")
_NOTHING = '("a" & "b")'
_EVERYTHING = f"(~{_NOTHING})"  # any bytes: llguidance sees at once that nothing is left without them


@lru_cache(4096)
def in_json(ranges: Ranges, dictated: bool) -> str:
    """Returns a regex for every way to write one of the characters inside a JSON string."""
    ways = [class_regex(plain)] if (plain := characters(ranges, _ALWAYS_ESCAPED)) else []
    if short := "".join(letter for each, letter in _SHORT_ESCAPES.items() if clipped(ranges, ord(each), 1)):
        ways.append(rf"\\[{literal_regex(short)}]")
    if basic := clipped(characters(ranges, _NEVER_ESCAPED * dictated), 0, _PLANE):
        ways.append(rf"\\u{digits_regex(basic, 4, 16)}")
    highs: dict[Ranges, list[tuple[int, int]]] = {}
    rest = clipped(ranges, _PLANE, _HALF**2)
    for high in sorted({high for first, last in rest for high in range(first // _HALF, last // _HALF + 1)}):
        lows = tuple((0xDC00 + first, 0xDC00 + last) for first, last in clipped(rest, high * _HALF, _HALF))
        runs = highs.setdefault(lows, [])
        runs.append((runs.pop()[0] if runs and runs[-1][1] == 0xD7FF + high else 0xD800 + high, 0xD800 + high))
    ways += [rf"\\u{digits_regex(tuple(runs), 4, 16)}\\u{digits_regex(lows, 4, 16)}" for lows, runs in highs.items()]
    return either(ways)


def bare(ranges: Ranges, dictated: bool) -> str:
    """Returns a regex for one of the characters, in a notation that has no escapes."""
    return class_regex(ranges)


def _assertions(node: Node) -> Iterator[Anchor | LookAhead]:
    if isinstance(node, Anchor | LookAhead):
        yield node
    if isinstance(node, Repeat | LookAhead):
        yield from _assertions(node.item)
    elif isinstance(node, Alternation):
        yield from (each for items in node.items for item in items for each in _assertions(item))


def _may_be_empty(node: Node) -> bool:
    if isinstance(node, Alternation):
        return any(all(map(_may_be_empty, items)) for items in node.items)
    return (
        not node.least or _may_be_empty(node.item) if isinstance(node, Repeat) else not isinstance(node, CharacterSet)
    )


class StringWriter:
    """Writes expressions for a string's content, without its quotes."""

    def __init__(self, lark: Lark, spelling: Spelling) -> None:
        self._lark, self._spelling = lark, spelling

    def content(self, case: Mapping[str, Any]) -> str:
        """Returns a terminal's expression for the strings that a case allows."""
        if "const" in case:
            return self._literal(case["const"], True)
        dictated = bool(case.get("patterns") or case.get("excludedPatterns"))
        parts = [self._search(pattern) for pattern in case.get("patterns", ())]
        unwanted = [self._search(pattern) for pattern in case.get("excludedPatterns", ())]
        unwanted += [self._literal(text, dictated) for text in case.get("excluded", ())]
        least, most = case.get("minLength", 0), case.get("maxLength")
        if not parts or least or most is not None:
            parts.insert(0, counted(self._one_of(ANYTHING, dictated), least, most))
        return self._lark.terminal(" & ".join([*parts, f"~({' | '.join(unwanted)})"] if unwanted else parts))

    def _literal(self, text: str, dictated: bool) -> str:
        regex = "".join(self._spelling(((ord(each),) * 2,), dictated) for each in text)
        return f"/{regex}/" if text else '""'

    def _one_of(self, ranges: Ranges, dictated: bool = True) -> str:
        return self._lark.terminal(f"/{self._spelling(ranges, dictated)}/") if ranges else _NOTHING

    def _any(self) -> str:
        return self._lark.terminal(f"{self._one_of(ANYTHING)}*")

    def _search(self, pattern: str) -> str:
        """Matches the strings in which a pattern matches anywhere."""
        whole = parse(pattern)
        try:
            if Anchor(True) not in _assertions(whole):
                return self._lark.terminal(f"{self._any()} {self._before(whole, self._any(), False)}")
            ways = [self._before(whole, self._any(), True)]
            if floating := tuple(items for items in whole.items if Anchor(True) not in items):
                ways.append(f"{self._one_of(ANYTHING)}+ {self._before(Alternation(floating), self._any(), False)}")
        except UnenforceableError as error:
            raise UnenforceableError(f"the pattern {pattern!r:.80} has {error}, which cannot be enforced") from None
        return self._lark.terminal(" | ".join(ways))

    def _before(self, node: Node, rest: str, at_start: bool | None) -> str:
        """Matches a node and then `rest`, to the string's end: an assertion is a condition on all that follows it.

        `at_start` says whether the node is at the start of the string, and is None if it may or may not be.
        """
        if not any(_assertions(node)):
            return f"{self._plain(node)} {rest}"
        rest = self._lark.terminal(rest)
        match node:
            case Anchor(True) if at_start is None:
                raise UnenforceableError("a ^ after something optional")
            case Anchor(True):
                return rest if at_start else _NOTHING
            case Anchor():
                return '""' if rest == self._lark.terminal(self._any()) else f'("" & {rest})'
            case LookAhead(item, wanted):
                return f"({rest} & {'' if wanted else '~'}({self._before(item, _EVERYTHING, at_start)}))"
            case Repeat(item, least, 1):
                return f"({self._before(item, rest, at_start)}{'' if least else f' | {rest}'})"
            case Alternation(sequences):
                return f"({' | '.join(self._sequence(items, rest, at_start) for items in sequences)})"
        raise UnenforceableError("a look-ahead or an anchor inside a repetition")

    def _sequence(self, items: tuple[Node, ...], rest: str, at_start: bool | None) -> str:
        places = []
        for item in items:
            places.append(at_start)
            if at_start is not False and not isinstance(item, Anchor | LookAhead):
                at_start = None if _may_be_empty(item) else False
        for item, place in zip(reversed(items), reversed(places), strict=True):
            rest = self._before(item, rest, place)
        return rest

    def _plain(self, node: Node) -> str:
        if isinstance(node, CharacterSet):
            return self._one_of(node.ranges)
        if isinstance(node, Repeat):
            return counted(self._plain(node.item), node.least, node.most)
        assert isinstance(node, Alternation)
        return self._lark.terminal(" | ".join(" ".join(map(self._plain, items)) or '""' for items in node.items))


@lru_cache(16)
def _try_alone(pattern: str) -> None:
    """Checks a pattern's cost in another process, since nothing could stop `allows` from compiling it in this one."""
    lark = Lark()
    try:
        check_cost("its pattern", lark.grammar(StringWriter(lark, in_json).content({"patterns": [pattern]})))
    except ArgumentError as error:
        raise UnenforceableError(str(error)) from None


def allows(case: Mapping[str, Any], text: str | None = None) -> bool:
    """Whether a case of type string allows this text or, given none, any text."""
    if not (case.get("patterns") or case.get("excludedPatterns")):
        least, most = case.get("minLength", 0), case.get("maxLength")
        length = least if text is None else len(text)
        return least <= length and (most is None or length <= most) and text not in case.get("excluded", ())
    for pattern in (*case.get("patterns", ()), *case.get("excludedPatterns", ())):
        if len(pattern) > SHORT and pattern not in FORMATS.values():
            _try_alone(pattern)
    lark = Lark()
    content = StringWriter(lark, in_json if text is None else bare).content(case)
    only = "" if text is None else f" & /{literal_regex(f'<{text}>')}/"
    matcher = byte_matcher(lark.grammar(lark.terminal(f'("<" {content} ">"){only}')))
    if matcher.is_error():
        raise UnenforceableError("its patterns are too complex to enforce")
    return matcher.try_consume_tokens([ord("<")]) == 1
