"""From the fields that a user wrote to a row's prompt and options."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar
from uuid import UUID

from tokenloom.api.fields import Fields
from tokenloom.api.openai.chat import read_chat
from tokenloom.api.openai.completions import read_completion
from tokenloom.api.openai.options import ParsedBody
from tokenloom.api.openai.response_input import read_response
from tokenloom.batch.cells import as_integer, column_name, is_blank, option_value, spells_a_chat, without_nulls
from tokenloom.batch.records import Row, UnreadableRow
from tokenloom.batch.template import DOUBLE_BRACES, Template
from tokenloom.chat.conversation import is_chat
from tokenloom.errors import ArgumentError, TokenloomError, errors_within, literal
from tokenloom.inputs import checks
from tokenloom.inputs.strict_json import parse_json
from tokenloom.options import WRITTEN_OPTIONS

PROMPT_FIELDS = ("prompt", "messages")
ROW_OPTIONS = ("system", *WRITTEN_OPTIONS)
_USUAL_FIELDS = frozenset(["id", *PROMPT_FIELDS, *ROW_OPTIONS])
_ENDPOINTS: dict[str, Callable[[Fields], ParsedBody]] = {
    "/v1/chat/completions": read_chat,
    "/v1/completions": read_completion,
    "/v1/responses": read_response,
}


def read_row_options(names: object) -> tuple[str, ...]:
    """Checks the columns that are to set options, given as a list or as one string with commas."""
    listed = names.split(",") if isinstance(names, str) else names
    if not isinstance(listed, list | tuple | set | frozenset):
        checks.refuse("row_options", names, "a list of names, such as ['max_tokens', 'system']")
    found = {column_name(checks.text("a name in <opt:row_options>", name)) for name in listed} - {""}
    with errors_within("<opt:row_options>"):
        checks.known_names(sorted(found), ROW_OPTIONS)
    return tuple(sorted(found))


@dataclass(frozen=True)
class RowParser:
    """Turns fields into rows. In a table, or if it `names_columns`, fields are data but for the `row_options`."""

    column: str | None = None
    chat: bool | None = False  # None sends a text as a message if the model `has_template`
    system: str | None = None
    row_options: tuple[str, ...] = ()
    encoding: str | None = None
    template: Template | None = None
    has_template: bool = False  # a chat template
    chat_cells: bool = False  # a cell of `column` that spells a chat is one
    strict_encoding: bool = True  # bytes that are not text refuse the file, and not only their row
    minus_one_seed: int | None = None  # what a row's seed of -1 stands for. None is unset
    column_hint: str = "--column. For one prompt a line, give --format lines"
    noun: ClassVar[str] = "prompt"
    usual_fields: ClassVar[tuple[str, ...]] = PROMPT_FIELDS

    def __post_init__(self) -> None:
        if self.template and self.column is not None:
            raise ArgumentError(f"<opt:template> and <opt:column> each say what the {self.noun} is. Give one")

    @property
    def names_columns(self) -> bool:
        return self.column is not None or self.template is not None

    @property
    def suits_plain_lines(self) -> bool:
        """They have one column, named prompt."""
        return (
            self.column is None
            and "prompt" in self._prompt_fields
            and (not self.template or len(self._prompt_fields) == 1)
        )

    @cached_property
    def _prompt_fields(self) -> tuple[str, ...]:
        if self.template:
            return tuple(self.template.names)
        return self.usual_fields if self.column is None else (column_name(self.column),)

    def parse(self, index: int, line: int, fields: object, *, cells: bool = False) -> Row:
        """Makes a row, which keeps any error. `cells` are a table's fields, which may spell values as text."""
        row = Row(index, line, index)
        try:
            if isinstance(fields, UnreadableRow):
                with suppress(ArgumentError):
                    row.id = _id(fields.id or index)
                raise ArgumentError(fields.problem)
            if not isinstance(fields, dict):
                checks.refuse("A row", fields, f'a JSON object, such as {{"{self.noun}": "Hi"}}')
            if self.is_openai(fields):
                _read_openai(row, fields)
                row.prompt = self._prompt(row.prompt, None, bool(self.chat))
            else:
                self._read_own(row, fields, cells)
            if type(seed := row.options.get("seed")) is int and seed == -1:
                del row.options["seed"]
                if self.minus_one_seed is not None:
                    row.options["seed"] = self.minus_one_seed
        except TokenloomError as error:
            row.error = str(error)
        return row

    def is_openai(self, fields: Collection[str]) -> bool:
        marked = "custom_id" in fields or ("url" in fields and "body" in fields)
        return not self.names_columns and marked and not self.prompt_columns(fields)

    def prompt_columns(self, names: Iterable[str]) -> list[str]:
        """Returns those that a prompt is made from, or none if a template lacks any."""
        found = [name for name in names if column_name(name) in self._prompt_fields]
        return [] if self._missing(found) else found

    def _missing(self, names: Iterable[str]) -> list[str]:
        if not self.template:
            return []
        present = set(map(column_name, names))
        return [spelling for name, spelling in self.template.names.items() if name not in present]

    def used_columns(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each column of a table that the job reads to the field that it gives."""
        names = list(names)
        used = {name: column_name(name) for name in names if column_name(name) in ("id", *self.row_options)}
        if not (prompts := self.prompt_columns(names)):
            raise self.no_prompts("column", names)
        used |= {name: column_name(name) for name in prompts}
        fields = [used[name] for name in names if name in used]
        if twice := next((each for each in fields if fields.count(each) > 1), None):
            raise ArgumentError(f"Two columns are named {twice!r}. Rename one")
        return used

    def knows(self, name: str) -> bool:
        """Whether a column with this name could mean something to a job."""
        return column_name(name) in (*_USUAL_FIELDS, *self._prompt_fields)

    def check_row_options(self, columns: Collection[str]) -> None:
        """Refuses a table that lacks a column which is to set an option."""
        if missing := sorted(set(self.row_options).difference(map(column_name, columns))):
            raise ArgumentError(
                f"<opt:row_options> names {missing[0]!r}, and there is no such column, only "
                f"{', '.join(map(repr, columns)):.300}"
            )

    def no_prompts(self, kind: str, names: Collection[str]) -> ArgumentError:
        if self.template:
            missing = (self._missing(names) or [*self.template.names.values()])[0]
            return ArgumentError(
                f"<opt:template> names {literal(repr(missing)):.80}, and there is no such {kind}, only "
                f"{literal(', '.join(map(repr, names))):.300}. {DOUBLE_BRACES}"
            )
        return ArgumentError(
            f"There is no {kind} named {self.column or self.noun!r}, only {', '.join(map(repr, names)):.300}. "
            f"Name the one that has the {self.noun}s with {self.column_hint}"
        )

    def _read_own(self, row: Row, fields: Mapping[str, Any], cells: bool) -> None:
        given = {
            name if name in _USUAL_FIELDS else column_name(name): value
            for name, value in fields.items()
            if value is not None and not (cells and is_blank(value))
        }
        names = self._prompt_fields
        if "id" in given:
            row.id = _id(given["id"])
        if self.template:
            prompt = self._filled(self.template, fields, cells)
            given, names = (
                {name: given[name] for name in self.row_options if name in given} | {"prompt": prompt},
                ("prompt",),
            )
        elif cells or self.column is not None:
            given = {name: value for name, value in given.items() if name in (*names, *self.row_options)}
        elif unknown := [name for name in given if name not in _USUAL_FIELDS]:
            _refuse_unknown(unknown[0])
        prompts = [name for name in names if name in given]
        if len(prompts) != 1:
            raise ArgumentError(f"The row has {'both prompt and messages. Give one' if prompts else f'no {names[0]}'}")
        prompt = given.pop(prompts[0])
        if prompts[0] == "messages" or (cells and self.chat_cells and spells_a_chat(prompt)):
            prompt = parse_json(prompt, "messages") if cells and isinstance(prompt, str) else prompt
            if not is_chat(prompt):
                checks.refuse("messages", prompt, 'a list such as [{"role": "user", "content": "Hi"}]')
        as_message = self.has_template and isinstance(prompt, str) if self.chat is None else self.chat
        row.prompt = self._prompt(without_nulls(prompt) if cells else prompt, given.get("system"), as_message)
        for name, value in given.items():
            if name in WRITTEN_OPTIONS and (value := option_value(name, value) if cells else value) is not None:
                row.options[name] = as_integer(value)

    def _filled(self, template: Template, fields: Mapping[str, Any], cells: bool) -> Any:
        if not cells and (missing := self._missing(fields)):
            raise ArgumentError(literal(f"The row has no {missing[0]}"))
        return template.fill({column_name(name): value for name, value in fields.items()})

    def _prompt(self, prompt: object, system: object, as_message: bool) -> object:
        """Wraps a text as a message if it needs that, and adds a system message unless the chat has its own."""
        if is_chat(prompt):
            if not any(isinstance(each, Mapping) and each.get("role") in ("system", "developer") for each in prompt):
                return [*self._opening(system), *prompt]
            if system is not None:
                raise ArgumentError("The row has both a system field and a system message. Give one")
            return prompt
        opening = self._opening(system)
        if not (as_message or opening):
            return prompt
        if not checks.text("The prompt of a chat", prompt):
            raise ArgumentError("The prompt is empty")
        return [*opening, {"role": "user", "content": str(prompt)}]

    def _opening(self, own: object) -> list[dict[str, str]]:
        system = self.system if own is None else checks.text("system", own)
        return [] if system is None else [{"role": "system", "content": system}]


@dataclass(frozen=True)
class TextParser(RowParser):
    """Makes rows of texts to embed. Every other field but the id is left alone."""

    column_hint: str = "--column. For one text a line, give --format lines"
    noun = "text"
    usual_fields = ("text", "input", "prompt")

    def is_openai(self, fields: Collection[str]) -> bool:
        return False

    def _read_own(self, row: Row, fields: Mapping[str, Any], cells: bool) -> None:
        given = {column_name(name): value for name, value in fields.items() if not is_blank(value)}
        if "id" in given:
            row.id = _id(given["id"])
        if self.template:
            row.prompt = str(self._filled(self.template, fields, cells))
            return
        if not (found := [name for name in self._prompt_fields if name in given]):
            raise ArgumentError(f"The row has no {self._prompt_fields[0]}")
        if len(found) > 1:
            raise ArgumentError(f"The row has both {found[0]} and {found[1]}. Choose one with --column")
        row.prompt = given[found[0]]


def _refuse_unknown(name: str) -> None:
    if checks.closest(name[:80], known := sorted(_USUAL_FIELDS)):
        checks.known_names([name[:80]], known)
    raise ArgumentError(f"Unknown option {name!r:.80}. If it is data, name the prompt's field with --column")


def _id(value: object) -> str | int:
    if type(value := as_integer(value)) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        raise ArgumentError(f"The id {value} is a float too large to hold every digit. Save ids as text or integers")
    if isinstance(value, UUID | Decimal):
        return str(value)
    return checks.text("id", value) if isinstance(value, str) else checks.refuse("id", value, "a string or an integer")


def _read_openai(row: Row, request: Mapping[str, Any]) -> None:
    """Fills in a row from a line of OpenAI's Batch API."""
    fields = Fields(request)
    if (name := fields.get("custom_id")) is not None:
        row.id = _id(name)
    fields.get("method", checks.one_of, ("POST",))
    url = fields.need("url", checks.one_of, _ENDPOINTS)
    fields.need("body")
    body = fields.inner("body")
    prompts, options = _ENDPOINTS[url](body)
    if len(prompts) != 1:
        body.refuse("prompt", "must be one prompt. Give each its own row")
    body.labels("model")
    body.unsupported("n", 1, why="a row has one result")
    body.unsupported("stream", False)
    body.unsupported("echo", False)
    fields.finish()
    row.prompt, row.options = prompts[0], {name: value for name, value in options.items() if value is not None}
    row.request = request
    if request["body"].get("seed") == -1:  # the server reads it as no seed, and a job has its own rule
        row.options["seed"] = -1
