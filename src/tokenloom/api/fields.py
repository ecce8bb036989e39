"""Reads a request's JSON objects. A known field is honoured or refused, and an unknown one passes unless misspelt."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from tokenloom.api.errors import ApiError
from tokenloom.api.unknown_fields import MAX_NAME, log_once, near_miss
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks

T = TypeVar("T")
_INDEX = re.compile(r"\[\d+\]")
_MOST_EXAMINED = 64  # unknown names in one request, since comparing each with all the known ones is slow


def an_object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        checks.refuse(name, value, "a JSON object")
    return value


def a_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list):
        checks.refuse(name, value, "a list")
    return value


def anything(name: str, value: object) -> Any:
    return value


class Fields:
    """Reads one JSON object, in which a null is an absent field. `finish` deals with unread fields at any depth."""

    def __init__(self, value: object, path: str = "") -> None:
        self._values = {key: item for key, item in an_object(path or "The body", value).items() if item is not None}
        self._prefix = path and path + "."
        self.known: set[str] = set()
        self._labels: set[str] = set()
        self._inner: list[Fields] = []

    def refuse(self, name: str, problem: str, code: str | None = None) -> NoReturn:
        raise ApiError(400, f"{self._prefix}{name} {problem}", field=self._prefix + name, code=code)

    def get(self, name: str, check: Callable[..., T] = anything, *limits: object) -> T | None:
        self.known.add(name)
        return self.need(name, check, *limits) if name in self._values else None

    def need(self, name: str, check: Callable[..., T] = anything, *limits: object) -> T:
        self.known.add(name)
        if name not in self._values:
            self.refuse(name, "is required", "missing_required_parameter")
        try:
            return check(self._prefix + name, self._values[name], *limits)
        except ArgumentError as error:
            raise ApiError(400, str(error), field=self._prefix + name) from None

    def any_of(self, names: Collection[str], check: Callable[..., T] = anything, *limits: object) -> T | None:
        """Reads a field that has several spellings, which must agree. Where `check` gives None, it counts as absent."""
        given = [(name, value) for name in names if (value := self.get(name, check, *limits)) is not None]
        for name, value in given[1:]:
            if value != given[0][1]:
                self.refuse(given[0][0], f"and {name} disagree. Send one")
        return given[0][1] if given else None

    def flag(self, name: str) -> bool:
        return bool(self.get(name, checks.boolean))

    def kind(self, supported: Collection[str], default: str | None = None) -> str:
        """Reads the object's `type` field, which must be one of `supported`."""
        kind = self.get("type", checks.text) or default or self.need("type", checks.text)
        if kind not in supported:
            self.refuse("type", f"{kind!r:.80} is not supported. Use {' or '.join(supported)}", "unsupported_value")
        return kind

    def inner(self, name: str) -> "Fields":
        """Reads a nested object. An absent one reads as empty."""
        self._inner.append(Fields(self.get(name, an_object) or {}, self._prefix + name))
        return self._inner[-1]

    def each(self, name: str) -> list["Fields"]:
        return self.adopt(name, self.get(name, a_list) or ())

    def adopt(self, name: str, objects: Iterable[object]) -> list["Fields"]:
        """Reads `objects` as if they were the list called `name`."""
        items = [Fields(item, f"{self._prefix}{name}[{i}]") for i, item in enumerate(objects)]
        self._inner += items
        return items

    def unsupported(self, name: str, *neutral: object, why: str = "") -> None:
        """Refuses the field, unless it has one of the `neutral` values, which ask for nothing."""
        value = self.get(name)
        if value is not None and value not in neutral:
            way = f"Leave it out, or send {json.dumps(neutral[0])}" if neutral else "Leave it out"
            self.refuse(name, f"is not supported{why and ': '}{why}. {way}", "unsupported_parameter")

    def labels(self, *names: str) -> None:
        """Accepts labels and hints, whatever their values. They cannot change the answer, even if misspelt."""
        self._labels.update(names)

    def ignore(self) -> None:
        """Accepts all of an object that is left out."""
        self._labels.update(self._values)

    def finish(self) -> None:
        """Refuses an unread field that is a near miss of a known one, and logs the names of the others."""
        unknown: dict[str, None] = {}
        for fields, name in self._unread():
            if len(unknown) == _MOST_EXAMINED:
                break
            if (path := _INDEX.sub("[]", fields._prefix) + name) not in unknown:
                if meant := near_miss(name, fields.known):
                    fields.refuse(name, f"is not a known field. Did you mean {meant}?", "unknown_parameter")
                unknown[path] = None
        for path in unknown:
            log_once(path)

    def _unread(self) -> Iterator[tuple["Fields", str]]:
        yield from (
            (self, name[:MAX_NAME]) for name in self._values if not (name in self.known or name in self._labels)
        )
        for fields in self._inner:
            yield from fields._unread()

    def __bool__(self) -> bool:
        return bool(self._values)
