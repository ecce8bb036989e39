"""`tokenloom chat`."""

from typing import Any

from tokenloom.cli.command import command
from tokenloom.cli.flags import ENCODING, IMAGE, JSON, LOAD_FLAGS, MODEL, SYSTEM, altered, given, load_from
from tokenloom.cli.generation_flags import GENERATION_FLAGS, SHOW_PROBABILITIES
from tokenloom.inputs import checks

# A chat cannot run tools. It still takes their flags, so as to say so.
_FLAGS = [altered(each, hidden="tool" in each.opts[0]) for each in GENERATION_FLAGS]


@command(MODEL, SYSTEM, IMAGE, ENCODING, SHOW_PROBABILITIES, JSON, *_FLAGS, *LOAD_FLAGS)
def chat(system: str | None, encoding: str | None, as_json: bool, **values: Any) -> int:
    """Talk to a model. /help lists the chat's commands.

    \b
    tokenloom chat HuggingFaceTB/SmolLM2-135M-Instruct --bits 8
    """
    from tokenloom.cli.chat.loop import run
    from tokenloom.cli.chat.session import ChatSession

    with load_from(values) as model:
        options = given([*GENERATION_FLAGS, SHOW_PROBABILITIES], values)
        session = ChatSession(model, values["source"], system or None, options, as_json)
        for name in values["image"]:
            session.attach(checks.path("image", name))
        return run(session, encoding)
