"""Reads the regular expressions of JSON Schema: ECMAScript's, and the usual additions of Python and Rust."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NoReturn, TypeAlias

from tokenloom.grammar.errors import UnenforceableError
from tokenloom.grammar.ranges import LAST, Range, Ranges, characters, clipped, outside
from tokenloom.grammar.syntax import QUANTIFIERS, Alternation, CharacterSet, Repeat, repeated

MAX_DEPTH = 32
ANYTHING = characters([(0, LAST)])

_TOKEN = re.compile(
    r"""\(\?(?:[:=!] | <[=!] | P?<\w+> | [a-zA-Z]*(?:-[a-z]+)?[:)]) | (?:[*+?] | \{\d{1,9}(?:,\d{0,9})?\})\??
    | \[\^?\](?:\[ | (?:\\. | [^][\\])*+)\]  # as in Python and Rust: for ECMAScript, the last ] would close nothing
    | \[\^?(?:\[:[a-z]+:\] | \\. | [^]\\])*+\]""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(
    r"""\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2} | \\u[0-9a-fA-F]{4} | \\U[0-9a-fA-F]{8}
    | \\x[0-9a-fA-F]{2} | \\[ux]\{[0-9a-fA-F]{1,6}\} | \\[pP](?:\{[\w =]+\} | [A-Z]) | \[:[a-z]+:\]
    | \\c[a-zA-Z] | \\. | .""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_VERBOSE, _REMARK = re.compile(r"\(\?([a-wU]*)x([a-wU]*)\)"), re.compile(r"\s+|#.*", re.ASCII)
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0, "b": 8}
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_SPACES = [(9, 13), (0x2000, 0x200A), *((ord(each),) * 2 for each in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
# Between these ranges all code points are unassigned, or all private, so the two at the ends speak for the rest.
_TELLING = characters([(0, 0x40000), (0xDFFFF, 0xE1000), (0xEFFFF, 0xF0000), (0xFFFFD, 0x100000), (0x10FFFD, LAST)])
_CLASSES = {"d": [(48, 57)], "w": [(48, 57), (65, 90), (95, 95), (97, 122)], "s": _SPACES}


@dataclass(frozen=True)
class Anchor:
    at_start: bool


@dataclass(frozen=True)
class LookAhead:
    item: "Group"
    wanted: bool


Group: TypeAlias = Alternation[tuple["Node", ...]]  # each alternative is a sequence
Node: TypeAlias = CharacterSet | Group | Repeat["Node"] | Anchor | LookAhead


@lru_cache(256)
def parse(pattern: str) -> Group:
    return _RegexParser(pattern).whole()


@lru_cache(64)
def _named_class(regex: str, last: int) -> Ranges | None:
    """Returns the characters of a Unicode property or a POSIX class, from the regex engine in `tokenizers`."""
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import Split

    try:
        split = Split(Regex(f"{regex}+"), "removed", invert=True)
    except Exception:
        return None
    text = "".join("".join(map(chr, range(low, high + 1))) for low, high in clipped(_TELLING, 0, last + 1))
    return characters((ord(run[0]), ord(run[-1])) for run, _ in split.pre_tokenize_str(text))


@lru_cache(1)
def _case_pairs() -> list[tuple[int, int]]:
    swapped = ((code, chr(code).swapcase()) for code in range(0x20000))
    return [(code, ord(other)) for code, other in swapped if len(other) == 1 and ord(other) != code]


class _RegexParser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._flags, self._tokens = pattern, set[str](), list[str]()
        at, is_verbose = 0, False
        if flags := _VERBOSE.match(pattern):
            self._set_flags(flags[1] + flags[2])
            at, is_verbose = flags.end(), True
        while found := _TOKEN.match(pattern, at) or _CHARACTER.match(pattern, at):
            remark = _REMARK.match(pattern, at) if is_verbose else None
            self._tokens += [] if remark else [found[0]]
            at = (remark or found).end()
        self._tokens.reverse()

    def whole(self) -> Group:
        choice = self._choice(0)
        return self._fail("a ) that closes nothing") if self._tokens else choice

    def _fail(self, what: str) -> NoReturn:
        raise UnenforceableError(f"the pattern {self._pattern!r:.80} has {what}")

    def _choice(self, depth: int) -> Group:
        sequences: list[list[Node]] = [[]]
        while self._tokens and self._tokens[-1] != ")":
            token, items = self._tokens.pop(), sequences[-1]
            if token == "|":
                sequences.append([])
            elif token[0] in QUANTIFIERS or (token[0] == "{" and token[1:]):
                if not items or isinstance(items[-1], Repeat):
                    self._fail(f"a {token} that repeats nothing")
                items[-1] = repeated(items[-1], token) or self._fail("a count that runs backwards")
            elif token[0] == "(" and token[-1] == ")":
                self._set_flags(token[2:-1])
            else:
                items.append(self._group(token, depth) if token[0] == "(" else self._item(token))
        return Alternation(tuple(map(tuple, sequences)))

    def _set_flags(self, text: str) -> None:
        on, _, off = text.partition("-")
        if unknown := set(on) - set("isuU"):
            self._fail(f"the flag {min(unknown)}, which cannot be enforced")
        self._flags = (self._flags | set(on)) - set(off)

    def _group(self, opener: str, depth: int) -> Node:
        if opener in ("(?<=", "(?<!"):
            self._fail("a look-behind, which cannot be enforced")
        if depth == MAX_DEPTH:
            self._fail(f"groups nested more than {MAX_DEPTH} deep")
        flags = self._flags
        if opener[-1] == ":":
            self._set_flags(opener[2:-1])
        inner, self._flags = self._choice(depth + 1), flags
        if not self._tokens:
            self._fail("an unclosed group")
        self._tokens.pop()
        return LookAhead(inner, opener == "(?=") if opener in ("(?=", "(?!") else inner

    def _item(self, token: str) -> Node:
        if token in ("^", r"\A", "$", r"\z", r"\Z"):
            return Anchor(token in ("^", r"\A"))
        if token in (r"\b", r"\B"):
            self._fail("a word boundary, which cannot be enforced")
        if token == ".":
            return CharacterSet(ANYTHING if "s" in self._flags else characters(ANYTHING, _LINE_ENDS))
        if token == "[":
            self._fail("an unclosed [")
        negated = token.startswith("[^")
        ranges = self._set(token[1 + negated : -1]) if token[0] == "[" else self._character(token)
        if "i" in self._flags:
            ranges = ranges + [(b, b) for a, b in _case_pairs() if any(low <= a <= high for low, high in ranges)]
        return CharacterSet(characters(outside(ranges) if negated else ranges))

    def _set(self, text: str) -> list[Range]:
        members, ranges = _CHARACTER.findall(text)[::-1], []
        while members:
            first = self._character(members.pop())
            if len(members) > 1 and members[-1] == "-" and _is_one(first) and _is_one(self._character(members[-2])):
                members.pop()
                first = [(first[0][0], self._character(members.pop())[0][0])]
                if first[0][1] < first[0][0]:
                    self._fail("a range that runs backwards")
            ranges += first
        return ranges

    def _character(self, token: str) -> list[Range]:
        kind = token[1:2]
        if kind in (":", "p", "P") and token[2:]:
            name = token[2:].strip("{}").rpartition("=")[2]
            found = _named_class(f"[{token}]", 127) if kind == ":" else _named_class(rf"\p{{{name}}}", LAST)
            if found is None:
                self._fail(f"the unknown class {token}")
            return outside(found) if kind == "P" else list(found)
        if kind.lower() in _CLASSES:
            return _CLASSES[kind] if kind.islower() else outside(_CLASSES[kind.lower()])
        if token.count("\\u") == 2:
            code = ord(bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be"))
        elif kind == "c" and token[2:]:
            code = ord(token[2]) % 32
        elif token[2:]:
            code = min(int(token[2:].strip("{}"), 16), LAST)
        elif kind in _CONTROLS:
            code = _CONTROLS[kind]
        elif token == "\\" or (kind.isascii() and kind.isalnum()):
            what = "a back-reference" if kind.isdigit() or kind == "k" else f"the escape {token}"
            self._fail(f"{what}, which cannot be enforced")
        else:
            code = ord(token[-1])
        return [(code, code)]


def _is_one(ranges: list[Range]) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]
