"""What every command shares: help in sections, and errors that say what to type."""

from collections.abc import Callable
from typing import Any

import click

from tokenloom.cli.completion import complete_values
from tokenloom.cli.flags import LOAD_FLAGS, MODEL, altered
from tokenloom.cli.generation_flags import GENERATION_FLAGS
from tokenloom.errors import MarkedMessage, TokenloomError, as_keyword

SHARED = {"Generation options": GENERATION_FLAGS, "Load options": LOAD_FLAGS}
ABOUT_MODEL = "MODEL is a hub id (owner/name), a folder, a file or ollama:NAME. MODEL:Q4_K_M chooses among GGUF files."


def spell(option: click.Option) -> str:
    """Returns a flag as --help shows it, such as `-o, --output DIR` or `--speculate / --no-speculate`."""
    names = " / ".join([", ".join(option.opts), *option.secondary_opts])
    return f"{names} {option.metavar}" if option.metavar else names


def command(*params: click.Parameter) -> Callable[[Callable[..., Any]], "Command"]:
    """Makes a function into a command that takes these arguments and flags. Its docstring is the help."""
    for parameter in params:
        complete_values(parameter)
    return click.command(cls=Command, params=list(params))


class Command(click.Command):
    allow_extra_args = True  # so that they get our own message

    def sections(self) -> dict[str, list[click.Option]]:
        """Groups the flags by title: the command's own, then each shared set that it takes most of."""
        sections = {"Options": [each for each in self.params if isinstance(each, click.Option) and not each.hidden]}
        for title, flags in SHARED.items():
            taken = [each for each in sections["Options"] if each.name in {flag.name for flag in flags}]
            if len(taken) > len(flags) / 2:
                sections |= {"Options": [each for each in sections["Options"] if each not in taken], title: taken}
        return sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if any(each.human_readable_name.rstrip(".") == MODEL.metavar for each in self.params):
            formatter.write_paragraph()
            with formatter.indentation():
                formatter.write_text(ABOUT_MODEL)
        sections = self.sections()
        sections["Options"] += filter(None, [self.get_help_option(ctx)])
        for title, options in sections.items():
            with formatter.section(title):
                formatter.write_dl([(spell(each), each.help or "") for each in options])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            if not ctx.resilient_parsing:
                self._refuse_repeats(ctx, args)
            extra = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ctx.fail(f"No such option {error.option_name}.{self._instead_of(error.option_name)}")
        if extra and not ctx.resilient_parsing:
            hint = f"Did you mean --{extra[0]}?" if f"--{extra[0]}" in self._flags() else self._about_arguments()
            ctx.fail(f"Too many arguments: {' '.join(extra):.80}. {hint}")
        return extra

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TokenloomError as error:
            error.args = (with_flags(error),)
            raise

    def _refuse_repeats(self, ctx: click.Context, args: list[str]) -> None:
        """Refuses a flag that is given two values. Click would keep the last without a word."""
        options = {
            each: altered(each, multiple=True) for each in self.get_params(ctx) if isinstance(each, click.Option)
        }
        parser = click.Command(None, params=[*options.values()], add_help_option=False).make_parser(ctx)
        values = parser.parse_args(list(args))[0]
        for option in options:
            if not option.multiple and isinstance(given := values.get(option.name or ""), list) and len(set(given)) > 1:
                if option.secondary_opts:
                    ctx.fail(f"{option.opts[-1]} and {option.secondary_opts[-1]} contradict each other. Give one.")
                ctx.fail(f"{option.opts[-1]} is given more than once, and takes one value. Give one.")

    def _flags(self) -> list[str]:
        return [flag for each in self.sections().values() for one in each for flag in one.opts + one.secondary_opts]

    def _arguments(self) -> list[str]:
        return [each.human_readable_name for each in self.params if isinstance(each, click.Argument)]

    def _about_arguments(self) -> str:
        if not (arguments := self._arguments()):
            return "It takes only options."
        return f"It takes {' and '.join(arguments)}. Put quotes around anything with spaces."

    def _instead_of(self, given: str) -> str:
        import difflib

        name = given.lstrip("-").replace("_", "-").lower()
        if name.upper() in self._arguments():
            return f" Give {name.upper()} with no flag before it."
        names = [flag[2:] for flag in self._flags() if flag.startswith("--")]
        close = [each for each in names if each.startswith(name)] or difflib.get_close_matches(name, names, 1, 0.7)
        return f" Did you mean --{' or --'.join(close)}?" if 0 < len(close) < 4 else ""


def with_flags(message: object) -> str:
    """Returns an error's or warning's text with `cache_bytes` as `--cache-bytes`, and `bits=4` as `--bits 4`."""
    if not (isinstance(message, MarkedMessage) and (context := click.get_current_context(silent=True))):
        return str(message)
    flags = {each.name: each.opts[-1] for each in context.command.params if isinstance(each, click.Option)}

    def spell(name: str, value: str | None) -> str:
        if name not in flags:
            return as_keyword(name, value)
        return flags[name] if value is None else flags[name] + " " + value.strip("'")

    return message.spelled(spell)
