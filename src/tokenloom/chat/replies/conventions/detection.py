"""Tells which convention a chat template teaches its model."""

from dataclasses import replace
from functools import lru_cache

from tokenloom.chat.call_layout import COMMON, HERMES, CallLayout, Style, pieces
from tokenloom.chat.dialect import KEY, NAME, VALUE, Dialect
from tokenloom.chat.layout_learning import ARGUMENTS, Sample
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.conventions.functionary import TO_ALL, FunctionaryCalls
from tokenloom.chat.replies.conventions.gemma4 import Gemma4Calls
from tokenloom.chat.replies.conventions.harmony import CHANNEL, CONSTRAIN, Harmony
from tokenloom.chat.replies.conventions.learnt import LearntCalls
from tokenloom.chat.replies.conventions.llama3 import Llama3Calls
from tokenloom.chat.replies.notations.json_text import NameAndJson, ObjectCall
from tokenloom.chat.replies.notations.python import PythonCall
from tokenloom.chat.replies.notations.tags import TaggedCall
from tokenloom.chat.replies.scanner import ReplyBuffer, Scanner
from tokenloom.errors import ArgumentError
from tokenloom.inputs.strict_json import json_or_none

_NOT_LEARNT = (Gemma4Calls(), Harmony(), FunctionaryCalls(), Llama3Calls())
_NOTATIONS = {Style.OBJECT: ObjectCall, Style.JSON: NameAndJson, Style.PYTHON: PythonCall, Style.TAGS: TaggedCall}
_LAYOUTS_KEPT = 16


@lru_cache(_LAYOUTS_KEPT)
def _learnt(layout: CallLayout) -> Convention:
    return LearntCalls(layout, _NOTATIONS[layout.style](layout))


@lru_cache(_LAYOUTS_KEPT)
def _reads_back(sample: Sample) -> bool:
    """Whether the convention that was learnt from a reply finds that reply's calls in it, and nothing else."""
    properties = dict(zip(ARGUMENTS, ({}, {}, {"type": "array"}, {}), strict=True))
    scan = Scanner({NAME: {"type": "object", "properties": properties}}, ReplyBuffer(sample.reply, ended=True))
    next(_learnt(sample.layout).read_answer(scan, Scanner.copy_until), None)
    arguments = "".join("\0" if kind == "call" else text for kind, text in scan.found).split("\0")
    return not arguments[0] and [*map(json_or_none, arguments[1:])] == [ARGUMENTS] * sample.calls


def _written_layout(sample: Sample | None, call: str) -> CallLayout | None:
    """Chooses between the layout that was learnt and a common one that `call`, without whitespace, shows."""
    learnt = sample.layout if sample and _reads_back(sample) else None
    common = next((layout for start, layout in COMMON.items() if start in call), None)
    if learnt and common and common.style is Style.OBJECT and pieces(learnt.start) == pieces(common.start):
        # Models write several calls as they were trained to, though Ollama's templates put them all in one tag.
        return replace(common, calls_end=learnt.calls_end)
    return learnt or common


def _layout_of(dialect: Dialect, call: str) -> CallLayout | None:
    if not dialect.shows_tools:
        layout, sample = dialect.offered_layout, dialect.learnt_sample
        return layout if layout is HERMES or (sample and _reads_back(sample)) else None
    if call:
        return _written_layout(dialect.learnt_sample, call)
    return HERMES if dialect.asks_for_hermes else dialect.unwritten_layout


def convention_of(dialect: Dialect) -> Convention:
    """Finds the convention of the calls that a template writes, or else of those that it or Tokenloom asks for."""
    call = "".join(dialect.sample_call.split()).replace(CONSTRAIN, "") if dialect.shows_tools else ""
    for word, placeholder in ((NAME, "NAME"), (KEY, "KEY"), (VALUE, "VALUE")):
        call = call.replace(word, placeholder)
    for convention in _NOT_LEARNT:
        if convention.sample in call:
            return convention
    if layout := _layout_of(dialect, call):
        return _learnt(layout)
    raise ArgumentError(
        "This model's chat template writes calls, or the thinking and text around them, in a way that tools cannot "
        "read. Give the tools in <opt:template_args> and read the calls from the text, or load the model with another "
        "<opt:chat_template>"
    )


def convention_without_tools(template: str) -> Convention | None:
    """Returns the convention that even a plain answer follows, if the template gives each message a header."""
    return Harmony() if CHANNEL in template else FunctionaryCalls() if TO_ALL in template else None
