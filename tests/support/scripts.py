"""Starts a server whose model follows a script."""

import json
from contextlib import contextmanager

from support import scripted_server
from support.chat_templates import OWN
from support.server import serving

_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
TEMPLATE = OWN["takes-anything"].replace("{{ m.content }}", _THOUGHT + "{{ m.content }}")
FLAGS = "--chat-template", TEMPLATE, "--context-length", 200_000, "--no-speculate"


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompts_of(script):
    return [json.loads(line) for line in script.with_suffix(".prompts").read_text().splitlines()]


@contextmanager
def scripted(model, folder, *flags):
    """The URL's `says` sets the reply, and then any pairs of a cue and a reply. `prompts` lists the model's since."""
    script = folder / "script.json"

    def says(reply, *pairs):
        script.write_text(json.dumps([("", reply), *pairs]))
        script.with_suffix(".prompts").write_text("")

    with serving(model, *FLAGS, *flags, env={"SCRIPT": str(script)}, launcher=[scripted_server.__file__]) as url:
        url.says, url.prompts = says, lambda: prompts_of(script)
        yield url
