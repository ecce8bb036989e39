"""The library's messages name options as Python spells them. A command's user needs the flags."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

import click

# Not a part of a path, of a quoted value or of a dotted key, and not a field that follows its file's name.
_NAME = re.compile(r"""(?<![\w/.'"`-])(?<!\.json: )([a-z_]+)(?:=('[^']*'|\d+)|(?![\w/='"`-]|\.\w))""")
# A name of one word, such as bits, is an option only as the subject of a message or as the object of its advice.
_SUBJECT = re.compile(r":| (must|is|needs|cannot|names|and)\b")
_ADVICE = re.compile(r"\b(set|lower|raise|leave|leave out|needs|takes no|load it with) $", re.IGNORECASE)
_PROSE = ("prompt", "system")  # a message shows these only in quotes


def with_flags(message: object, typed: Iterable[str] = ()) -> str:
    """As the running command spells its options: `cache_bytes` becomes `--cache-bytes`, and `bits=4` `--bits 4`.

    A name that the user has typed in a value, such as a folder called `draft_model`, stays as it was typed. `typed` are
    values that were not on the command line.
    """
    if not (context := click.get_current_context(silent=True)):
        return str(message)
    values = [value for name, value in context.params.items() if isinstance(value, str) and name not in _PROSE]
    literal = set(_names_in([*values, *typed]))
    options = [each for each in context.command.params if isinstance(each, click.Option)]
    flags = {each.name: each.opts[-1] for each in options if each.name and each.name not in literal}
    return _NAME.sub(lambda match: _respell(match, flags), str(message))


def _names_in(values: Iterable[str]) -> Iterator[str]:
    """A message may show a path as it was typed, tidied, or by its last part."""
    for value in values:
        path = os.path.normpath(value)
        yield from (match[1] for form in (value, path, os.path.basename(path)) for match in _NAME.finditer(form))


def _respell(match: re.Match[str], flags: Mapping[str, str]) -> str:
    name, value = match.groups()
    if name not in flags:
        return match[0]
    if value:
        return flags[name] + " " + value.strip("'")
    is_subject = match.start() == 0 and _SUBJECT.match(match.string, match.end())
    return flags[name] if "_" in name or is_subject or _ADVICE.search(match.string, 0, match.start()) else name
