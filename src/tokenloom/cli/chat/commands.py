"""The commands that start with a slash."""

import difflib
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import click

from tokenloom.chat.history import ChatHistory, text_of
from tokenloom.cli.chat.entries import unfenced
from tokenloom.cli.chat.saved import ChatFiles
from tokenloom.cli.chat.session import ChatSession
from tokenloom.cli.generation_flags import GENERATION_FLAGS, SHOW_PROBABILITIES
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.inputs.strict_json import json_or_none
from tokenloom.model import pipeline_of
from tokenloom.options import OPTIONS
from tokenloom.system.terminal import DIM, note, write_fields

_FLAGS = {each.opts[0].removeprefix("--"): each for each in [*GENERATION_FLAGS, SHOW_PROBABILITIES]}


class Quit(Exception):
    """The user has asked to leave."""


def _hint(name: str, known: Collection[str], listing: str) -> str:
    close = [each for each in known if each.startswith(name)] or difflib.get_close_matches(name[:40], known, 1)
    return f"Did you mean {' or '.join(close)}?" if 0 < len(close) < 4 else f"{listing} lists them."


def _flag(name: str) -> tuple[str, click.Option]:
    """Returns an option's Python name and its flag, from either spelling."""
    name = name.removeprefix("--").replace("_", "-")
    if name not in _FLAGS:
        raise ArgumentError(f"Unknown option {name[:40]!r}. {_hint(name, _FLAGS, '/options')}")
    return name.replace("-", "_"), _FLAGS[name]


def _value(name: str, flag: click.Option, text: str) -> Any:
    """Parses a value as its flag would. Stop strings may also be JSON, which can spell a newline or a list."""
    if name in OPTIONS and OPTIONS[name].syntax == "texts":
        if (texts := json_or_none(text, lenient=True) if text.startswith(('"', '["')) else text) is None:
            checks.refuse(name, text, "plain text, or a JSON string or list")
        return [texts] if isinstance(texts, str) else texts
    try:
        if flag.is_flag:
            return click.BOOL.convert(text, None, None)
        parts = text.split() if flag.multiple and "{" not in text else [text]
        parser = click.Command(None, params=[flag])
        return parser.make_context(None, [f"{flag.opts[0]}={part}" for part in parts]).params[name]
    except click.ClickException as error:
        raise ArgumentError(f"{name.replace('_', '-')}: {error.message}") from None


def _show_options(session: ChatSession, names: list[str]) -> None:
    values = pipeline_of(session.model).options.interactive_defaults | session.options
    shown = {n.replace("_", "-"): json.dumps(values[n], ensure_ascii=False) if n in values else "unset" for n in names}
    write_fields(shown, sys.stderr)


def _options(session: ChatSession, _: str) -> None:
    _show_options(session, [_flag(name)[0] for name in _FLAGS])


def _set(session: ChatSession, argument: str) -> None:
    match = re.fullmatch(r"([\w-]+)(?:(?:\s*=\s*|\s+)(.+))?", argument, re.DOTALL)
    if not match:
        raise ArgumentError("Give an option and a value, as in /set top-k 20. /options lists them")
    name, flag = _flag(match[1])
    if not match[2] and not flag.is_flag:
        raise ArgumentError(f"Give a value: /set {match[1]} {flag.metavar}")
    session.configure(session.history.system, session.options | {name: _value(name, flag, match[2] or "on")})
    _show_options(session, [name])


def _unset(session: ChatSession, argument: str) -> None:
    if not argument:
        raise ArgumentError("Name an option, as in /unset seed. /options lists them")
    if argument == "system":
        session.configure(None, session.options)
        note("Removed the system message.")
        return
    name, _ = _flag(argument)
    session.configure(session.history.system, {k: v for k, v in session.options.items() if k != name})
    _show_options(session, [name])


def _system(session: ChatSession, argument: str) -> None:
    if argument:
        session.configure(unfenced(argument), session.options)
        note("Set the system message.")
    else:
        note(session.history.system or "There is no system message. /system TEXT sets one.")


def _reset(session: ChatSession, _: str) -> None:
    session.history, session.files = ChatHistory(session.history.system), ChatFiles()
    session.attached = []
    note(f"Started a new chat{', with the same system message' if session.history.system else ''}.")


def _path(argument: str, otherwise: Path | None = None) -> Path:
    if not argument and otherwise:
        return otherwise
    name = argument[1:-1] if re.fullmatch(r"""(["']).*\1""", argument) else argument
    if not name or "\0" in name or "\n" in name:
        raise ArgumentError("Name a file, such as chat.json")
    return Path(os.path.expanduser(name))


def _image(session: ChatSession, argument: str) -> None:
    if not argument:
        raise ArgumentError("Name a picture, as in /image photo.jpg")
    path = _path(argument)
    session.attach(path if os.path.lexists(path) else Path(str(path).replace("\\ ", " ")))  # as a dragged file is spelt
    count = len(session.attached)
    note(f"The next message will have {'this picture' if count == 1 else f'{count} pictures'}.")


def _turns(history: ChatHistory) -> str:
    return f"{len(history.turns)} turn{'' if len(history.turns) == 1 else 's'}"


def _save(session: ChatSession, argument: str, overwrite: bool = False) -> None:
    path = _path(argument, session.files.latest)
    session.files.save(path, session.history, session.source, overwrite=overwrite)
    note(f"Saved {_turns(session.history)} to {path}.")


def _load(session: ChatSession, argument: str) -> None:
    path = _path(argument)
    session.history = loaded = session.files.load(path)
    note(f"Loaded {_turns(loaded)}{' and a system message' if loaded.system else ''} from {path}.")
    for message in loaded.messages()[-2:]:
        text = " ".join(text_of(message)[:1000].split())
        note(f"  {message['role']}: {text[:60]}{'...' if text[60:] else ''}", DIM)
    if loaded.unanswered is not None:
        note("The last message has no reply. /retry asks for one.")


def _help(session: ChatSession, _: str) -> None:
    write_fields({f"{name} {each.argument}": each.help for name, each in _COMMANDS.items()}, sys.stderr)
    keys = (
        'Enter sends. For several lines, paste them, press Alt-Enter, or put them between two lines of """. '
        "Up and Ctrl-R search what you have typed before. Ctrl-C stops a reply."
    )
    note("\n" + textwrap.fill(keys, 78))


def _quit(session: ChatSession, _: str) -> None:
    raise Quit


class _Command(NamedTuple):
    run: Callable[[ChatSession, str], None]
    argument: str
    help: str


_COMMANDS = {
    "/retry": _Command(lambda session, _: session.retry(), "", "Get another reply to the last message"),
    "/reset": _Command(_reset, "", "Start again, with the same system message and options"),
    "/system": _Command(_system, "[TEXT]", "Show or set the system message"),
    "/image": _Command(_image, "FILE", "Add a picture to the next message"),
    "/options": _Command(_options, "", "Show the options"),
    "/set": _Command(_set, "NAME VALUE", "Change one, as in /set temperature 0.5"),
    "/unset": _Command(_unset, "NAME", "Go back to its default. /unset system removes that message"),
    "/save": _Command(_save, "[FILE]", "Save the chat"),
    "/save!": _Command(lambda session, name: _save(session, name, True), "[FILE]", "Save it over an existing file"),
    "/load": _Command(_load, "FILE", "Go on with a saved chat in place of this one"),
    "/help": _Command(_help, "", "Show this list"),
    "/quit": _Command(_quit, "", "Leave. So does Ctrl-D"),
}
_ALIASES = {"/exit": "/quit", "/bye": "/quit", "/clear": "/reset", "/?": "/help", "/": "/help"}


def handle_entry(session: ChatSession, entry: str) -> None:
    """Runs a command or sends a message. `/etc/hosts` and `/* note */` start messages."""
    match = re.fullmatch(r"(/[A-Za-z]+!?|/\?|/(?=\s*$))(\s.*)?", entry, re.DOTALL)
    if not match:
        if (message := unfenced(entry)).strip():
            session.ask(message)
        return
    name, argument = _ALIASES.get(match[1].lower(), match[1].lower()), (match[2] or "").strip()
    if name not in _COMMANDS:
        hint = _hint(name, _COMMANDS, "/help")
        raise ArgumentError(f"Unknown command {name[:40]}. {hint}\nTo send it as a message, start with a space.")
    if argument and not _COMMANDS[name].argument:
        raise ArgumentError(f"{name} takes nothing after it")
    _COMMANDS[name].run(session, argument)
