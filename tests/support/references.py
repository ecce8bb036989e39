"""Writes the parts of the manual that come from the code: `PYTHONPATH=tests python -m support.references`."""

import inspect
import re
from pathlib import Path

import click

from support import family_table
from tokenloom.cli.command import SHARED, spell
from tokenloom.cli.group import commands

COMMANDS_PAGE = Path(__file__).parents[2] / "docs/commands.md"
MARK = "<!-- The rest is written by: PYTHONPATH=tests python -m support.references -->\n"
GUIDES = {
    "batch": "[Batch jobs](batch.md)",
    "bench": "[Performance](performance.md#on-your-machine)",
    "cache": "[Models larger than memory](models.md#models-larger-than-memory)",
    "chat": "[Chat](chat.md)",
    "generate": "[Generating text](generate.md)",
    "info": "[Models](models.md)",
    "perplexity": "[Measuring quality](evaluate.md)",
    "quantize": "[Quantising](quantize.md)",
    "serve": "[Serving](server.md)",
    "Generation options": "[Python's options](python.md#options)",
    "Load options": "[Python's load options](python.md#loading)",
}


def _prose(text):
    return re.sub(r"--[a-z-]+|\$'[^']*'|\*", r"`\g<0>`", " ".join(text.split()))


def _table(options):
    rows = [("Flag", "Meaning"), ("---", "---"), *((f"`{spell(each)}`", _prose(each.help)) for each in options)]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def _taken(title, options):
    absent = [f"`{each.opts[0]}`" for each in SHARED[title] if each.name not in {one.name for one in options}]
    link = f"the [{title.lower()}](#{title.lower().replace(' ', '-')})"
    return f"{link} (without {', '.join(absent)})" if absent else link


def _section(name, command):
    """A shared flag that the command has reworded is in its own table too."""
    usage = " ".join(["tokenloom", name, *command.collect_usage_pieces(click.Context(command))])
    about = [_prose(part) for part in inspect.cleandoc(command.help).split("\n\n") if not part.startswith("\b")]
    sections = command.sections()
    own = sections.pop("Options")
    for title, options in sections.items():
        own += [each for each in options if each.help not in {shared.help for shared in SHARED[title]}]
    parts = [f"## {name}", f"`{usage}`", " ".join([*about, f"See {GUIDES[name]}."]), _table(own)]
    return [*parts, f"It also takes {' and '.join(map(_taken, sections, sections.values()))}."] if sections else parts


def commands_page():
    parts = [part for name in sorted(commands.commands) for part in _section(name, commands.commands[name])]
    for title, options in SHARED.items():
        parts += [f"## {title}", f"These are {GUIDES[title]}, with dashes.", _table(options)]
    return COMMANDS_PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    COMMANDS_PAGE.write_text(commands_page())
    family_table.write()
