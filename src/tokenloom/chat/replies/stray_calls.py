"""Finds calls that a model meant and did not mark as it should: with no opening marker, or in unclosed thinking.

Such a call counts only once it is whole and its surroundings show that it is no mention, so its text is held back.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.fences import is_in_code
from tokenloom.chat.replies.scanner import Kind, Parser, Scanner
from tokenloom.chat.replies.value_types import is_valid
from tokenloom.inputs.strict_json import json_or_none

_ARGUMENTS_KEY = re.compile(r'"(arguments|parameters)"\s*:')


@dataclass(frozen=True, slots=True)
class StrayCalls:
    """Finds unmarked calls. No grammar has constrained them, so they are checked against `strict` and `parallel`."""

    convention: Convention
    openings: Sequence[str]  # what a call without its marker starts with
    strict: Mapping[str, Mapping[str, Any]]
    parallel: bool

    def copy_until(self, scan: Scanner, kind: Kind, ends: Sequence[str]) -> Parser[None]:
        return self._copy_thinking(scan, ends) if kind == "reasoning" else self._copy_answer(scan, ends)

    def _copy_answer(self, scan: Scanner, ends: Sequence[str]) -> Parser[None]:
        """Copies an answer up to one of `ends`, and reports the unmarked calls in it."""
        while (yield from self._reach(scan, "text", ends, self.openings)):
            tried: list[Scanner] = []
            if not is_in_code(scan.said) and (calls := (yield from self._in_answer(scan, tried))):
                yield from self._adopt(scan, calls)
            else:
                yield from _pass_on(scan, "text", tried, ends)

    def _copy_thinking(self, scan: Scanner, ends: Sequence[str]) -> Parser[None]:
        """Copies thinking up to one of `ends`. If the model ends the reply with whole calls instead, they count."""
        while (yield from self._reach(scan, "reasoning", ends, (self._marker, *self.openings))):
            calls: list[Scanner] = []
            while call := (yield from self._attempt(calls[-1] if calls else scan, ends)):
                calls.append(call)
                if not self._is_whole(call):
                    break
            if calls and self._is_whole(calls[-1]) and (yield from calls[-1].is_at_end()) and not scan.cut:
                yield from self._adopt(scan, calls)
            else:
                yield from _pass_on(scan, "reasoning", calls, ends)

    def _reach(self, scan: Scanner, kind: Kind, ends: Sequence[str], openings: Sequence[str]) -> Parser[bool]:
        """Copies text up to an end or an opening, and returns whether it stopped at an opening."""
        yield from scan.copy_until(kind, ends, openings)
        start = scan.at
        yield from scan.skip_spaces()
        found = not (yield from scan.sees(*ends)) and (yield from scan.peek())
        scan.at = start
        return bool(found)

    def _in_answer(self, scan: Scanner, calls: list[Scanner]) -> Parser[list[Scanner]]:
        """Reads a run of calls into `calls`, and returns those that count.

        They count if a closing marker ends them, or the reply does, or they have lines of their own.
        """
        convention = self.convention
        starts_line = yield from _starts_line(scan)
        stands_out = convention.unmistakable and starts_line
        while call := (yield from self._attempt(calls[-1] if calls else scan, (), marked=False)):
            calls.append(call)
            if not self._is_whole(call):
                is_cut_off = call.cut and call.starved
                return [] if not stands_out else calls if is_cut_off else calls[:-1]
            if self._is_closed(call):
                return calls
            if stands_out and (yield from call.fork().sees("\n")):
                return calls
        ends_text = calls and ((yield from calls[-1].is_at_end()) or (yield from calls[-1].fork().accept(self._marker)))
        return calls if ends_text and (starts_line or convention.unmistakable) else []

    @property
    def _marker(self) -> str:
        return self.convention.markers[0]

    def _attempt(self, after: Scanner, ends: Sequence[str], marked: bool = True) -> Parser[Scanner | None]:
        """Returns a fork that has read the next call or ran out of text in it, or None if no call comes next.

        An unfinished call that is only mentioned must not swallow what follows, so it may hold no end or other opening.
        """
        call = after.fork()
        yield from call.skip_spaces()
        has_marker = marked and (yield from call.accept(self._marker))
        if not has_marker and not (yield from call.sees_opening(self.openings)):
            return None
        yield from call.skip_spaces()
        start = searched = call.at
        barriers = self.convention.barriers(ends)

        def overran() -> bool:
            nonlocal searched
            since, searched = searched, call.at
            return any(call.text.find(each, max(start + 1, since - len(each)), call.at) >= 0 for each in barriers)

        call.starved = False
        for _ in self.convention.read_calls(call):
            if overran():
                return None
            yield
        if overran() or not (call.calls > after.calls or call.starved):
            return None
        is_data = not (has_marker or self.convention.unmistakable or _ARGUMENTS_KEY.search(call.since(start)))
        return None if is_data and not self._is_closed(call) else call

    def _is_closed(self, call: Scanner) -> bool:
        return self.convention.closer is not None and call.text.endswith(self.convention.closer, 0, call.at)

    def _is_whole(self, call: Scanner) -> bool:
        found: list[tuple[str, list[str]]] = []
        for kind, text in call.found:
            if kind == "call":
                found.append((text, []))
            elif kind == "arguments":
                found[-1][1].append(text)
        values = [(name, json_or_none("".join(parts))) for name, parts in found]
        return bool(values) and all(
            isinstance(value, dict) and (name not in self.strict or is_valid(value, self.strict[name]))
            for name, value in values
        )

    def _adopt(self, scan: Scanner, calls: Sequence[Scanner]) -> Parser[None]:
        """Emits the calls that forks have read. If only one is allowed, the reply ends with it, as under a grammar."""
        found = [each for call in calls for each in call.found]
        starts = [index for index, (kind, _) in enumerate(found) if kind == "call"]
        for kind, text in found if self.parallel or not starts[1:] else found[: starts[1]]:
            scan.emit(kind, text)
        scan.at = calls[-1].at
        if not self.parallel or not self._is_whole(calls[-1]) or (yield from calls[-1].is_at_end()):
            yield from scan.skip_rest()


def _starts_line(scan: Scanner) -> Parser[bool]:
    """Whether what follows the whitespace starts a line or the answer, or abuts the end of a sentence."""
    gap = yield from scan.fork().skip_spaces()
    return "\n" in gap or not scan.said or scan.said.endswith("\n") or (not gap and scan.said[-1] in ".!?")


def _pass_on(scan: Scanner, kind: Kind, tried: Sequence[Scanner], ends: Sequence[str]) -> Parser[None]:
    """Emits as text the next character and all that was read as calls in vain, so that it is read only once."""
    start = scan.at
    yield from scan.skip_spaces()
    yield from scan.take()
    reach = max([scan.at, *(call.at for call in tried if call.found)])
    scan.at = min([reach, *(at for end in ends if (at := scan.text.find(end, scan.at, reach)) >= 0)])
    scan.back_over_spaces()
    scan.emit(kind, scan.since(start))
