"""`tokenloom serve`."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import click

from tokenloom.cli.command import command, with_flags
from tokenloom.cli.flags import LOAD_FLAGS, flag, given, switch
from tokenloom.errors import ArgumentError, TokenloomError, literal
from tokenloom.system.terminal import DIM, note, write

_KEYS = "TOKENLOOM_API_KEY"
_SECONDS = click.FloatRange(0, 86_400, min_open=True)
SERVER_FLAGS = [
    flag("--host", str, "ADDRESS", "Default: 127.0.0.1."),
    flag("--port", click.IntRange(0, 65535), "N", "0 picks a free one. Default: 8000."),
    flag("--api-key", str, "KEY", f"Clients must send one. Repeatable. Or set {_KEYS}.", multiple=True, envvar=_KEYS),
    switch("--no-api-key", "Let anyone in. A --host beyond loopback needs this or a key."),
    flag("--served-name", str, "NAME", "A model's name, in place of MODEL's. Once for each.", multiple=True),
    flag("--allow-origin", str, "ORIGIN", "A site allowed by CORS, or *. Repeatable.", multiple=True),
    flag("--allow-host", str, "NAME", "Another name for this host, or *. Repeatable.", multiple=True),
    flag("--max-requests", click.IntRange(1), "N", "Running or waiting. More get a 429. Default: 256."),
    flag("--prompt-chunk", click.IntRange(1), "N", "Prompt tokens per step while others decode. Default: 128."),
    flag("--client-timeout", _SECONDS, "SECONDS", "To send a request, or go on reading. Default: 30."),
    flag("--drain-timeout", _SECONDS, "SECONDS", "To finish requests after SIGTERM. Default: 30."),
]
_MODELS = click.Argument(["sources"], metavar="MODEL...", nargs=-1, required=True)
_ADAPTERS = flag("--adapter", str, "[NAME=]FOLDER|ID", "A LoRA adapter. Requests choose named ones.", multiple=True)
_LOAD_FLAGS = [_ADAPTERS if each.name == "adapter" else each for each in LOAD_FLAGS]
_NO_SPECULATION = switch("--no-speculate", "Draft no tokens by default, and leave out a drafting head.")


@command(_MODELS, *SERVER_FLAGS, _NO_SPECULATION, *_LOAD_FLAGS)
def serve(sources: tuple[str, ...], no_speculate: bool | None, **values: Any) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a page to try models in.

    MODEL may also be a folder of models. Requests choose among several by name.

    \b
    tokenloom serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
        way_out = "Install Tokenloom's server extra: pip install '.[server]' in its folder"
        raise TokenloomError(f"The server needs {', '.join(missing)}. {way_out}")
    from tokenloom.server.config import ServerConfig
    from tokenloom.server.listener import listen, run, url_of
    from tokenloom.server.models import ServedModels
    from tokenloom.server.naming import name_models

    config = ServerConfig(**given(SERVER_FLAGS, values))
    config.check_exposure()
    options = given(_LOAD_FLAGS, values)
    options |= {"speculate": not no_speculate, **_adapters(options.pop("adapter", ()))}
    named = name_models(sources, config.served_name, options)
    with listen(config) as socket, closing(ServedModels(named, config)) as models:
        for name, error in models.start().items():
            warnings.warn(f"{name} cannot be served. {with_flags(error)}", stacklevel=1)
        run(models, config, socket, lambda: _announce([card.name for card in models.cards()], url_of(socket)))


def _adapters(flags: Sequence[str]) -> dict[str, Any]:
    """Reads --adapter's values as the options `adapter` and `adapters`. A path may have an equals sign of its own."""
    named: dict[str, str] = {}
    plain = {each for each in flags if "=" not in each or os.path.exists(each)}
    if len(plain) > 1:
        raise ArgumentError("--adapter is given more than once. Name each, as in --adapter NAME=FOLDER")
    for name, _, source in (each.partition("=") for each in flags if each not in plain):
        if named.setdefault(name, source) != source:
            raise ArgumentError(f"--adapter gives the name {literal(name)} to two adapters")
    return ({"adapter": plain.pop()} if plain else {}) | ({"adapters": named} if named else {})


def _announce(names: Sequence[str], url: str) -> None:
    write(f"Serving {', '.join(names)} at {url}\n")
    if sys.stderr.isatty():
        note(f"Open it in a browser, or give an OpenAI client the base URL {url}/v1. Ctrl-C stops it.", DIM)
