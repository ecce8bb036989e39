"""Shows the options that a message names as the running command's flags."""

import click

from tokenloom.errors import MarkedMessage, as_keyword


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
