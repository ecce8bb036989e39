"""Writes the parts of the manual that come from the code: `PYTHONPATH=tests python -m support.references`."""

import inspect
import re
from itertools import chain
from pathlib import Path

import click

from support import family_table
from tokenloom.cli.command import SHARED, spell
from tokenloom.cli.flags import ENCODING, JSON, SYSTEM
from tokenloom.cli.generation_flags import SHOW_PROBABILITIES
from tokenloom.cli.group import commands

COMMANDS_PAGE = Path(__file__).parents[2] / "docs/commands.md"
MARK = "<!-- The rest is written by: PYTHONPATH=tests python -m support.references -->\n"
COMMON = [JSON, ENCODING, SYSTEM, SHOW_PROBABILITIES]
GUIDES = {
    "batch": "[Batch jobs](batch.md)",
    "bench": "[Performance](performance.md#on-your-machine)",
    "cache": "[Models larger than memory](models.md#models-larger-than-memory)",
    "chat": "[Chat](chat.md)",
    "embed": "[Embeddings](embeddings.md#files)",
    "generate": "[Generating text](generate.md)",
    "info": "[Models](models.md)",
    **dict.fromkeys(("list", "pull", "remove"), "[Downloads](downloads.md)"),
    "perplexity": "[Measuring quality](evaluate.md)",
    "quantize": "[Quantising](quantize.md)",
    "serve": "[Serving](server.md)",
    "Generation options": "[Python's options](python.md#options)",
    "Load options": "[Python's load options](python.md#loading)",
}


def _prose(text):
    return re.sub(r"--[a-z-]+|\$'[^']*'|\*", r"`\g<0>`", " ".join(text.split()))


def _list(options):
    flags = [re.sub(r"--(\S+) / --no-\1", r"--[no-]\1", spell(each)) for each in options]
    return "\n".join(f"- `{flag}`: {_prose(each.help)}" for flag, each in zip(flags, options, strict=True))


def _taken(title, options):
    absent = [f"`{each.opts[0]}`" for each in SHARED[title] if each.name not in {one.name for one in options}]
    link = f"[{title.lower()}](#{title.lower().replace(' ', '-')})"
    return f"{link} (except {', '.join(absent)})" if absent else link


def _section(name, command):
    """A shared flag is described once, unless the command has reworded it."""
    usage = " ".join(["tokenloom", name, *command.collect_usage_pieces(click.Context(command))[1:]])
    about = [_prose(part) for part in inspect.cleandoc(command.help).split("\n\n") if not part.startswith("\b")]
    sections = command.sections()
    shared = {(each.name, each.help) for each in chain(COMMON, *SHARED.values())}
    own = [each for each in chain(*sections.values()) if (each.name, each.help) not in shared]
    taken = [f"`{each.opts[0]}`" for each in sections.pop("Options") if each not in own]
    taken += map(_taken, sections, sections.values())
    parts = [f"## {name}", f"`{usage}`", " ".join([*about, f"See {GUIDES[name]}."])]
    parts += [_list(own)] if own else []
    return [*parts, f"{'Also' if own else 'Takes'} {', '.join(taken)}."] if taken else parts


def commands_page():
    parts = [part for name in sorted(commands.commands) for part in _section(name, commands.commands[name])]
    parts += ["## Common flags", _list(COMMON)]
    for title, options in SHARED.items():
        parts += [f"## {title}", f"{GUIDES[title]} have the details.", _list(options)]
    return COMMANDS_PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    COMMANDS_PAGE.write_text(commands_page())
    family_table.write()
