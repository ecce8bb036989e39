"""`tokenloom serve`."""

import os
import sys
from importlib.util import find_spec
from typing import Any

import click

from tokenloom.cli.command import command
from tokenloom.cli.flags import LOAD_FLAGS, MODEL, flag, given, load_from, switch
from tokenloom.errors import TokenloomError
from tokenloom.system.terminal import DIM, note, write

_SECONDS = click.FloatRange(0, 86_400, min_open=True)
SERVER_FLAGS = [
    flag("--host", str, "ADDRESS", "Default: 127.0.0.1."),
    flag("--port", click.IntRange(0, 65535), "N", "0 picks a free one. Default: 8000."),
    flag("--api-key", str, "KEY", "Clients must send it. Or set TOKENLOOM_API_KEY.", envvar="TOKENLOOM_API_KEY"),
    switch("--no-api-key", "Let anyone in. A --host beyond loopback needs this or a key."),
    flag("--served-name", str, "NAME", "If set, other model names are refused. Default: MODEL's."),
    flag("--allow-origin", str, "ORIGIN", "A site allowed by CORS, or *. Repeatable.", multiple=True),
    flag("--allow-host", str, "NAME", "Another name for this host, or *. Repeatable.", multiple=True),
    flag("--max-requests", click.IntRange(1), "N", "Running or waiting. More get a 429. Default: 256."),
    flag("--prompt-chunk", click.IntRange(1), "N", "Prompt tokens per step while others decode. Default: 128."),
    flag("--client-timeout", _SECONDS, "SECONDS", "To send a request, or go on reading. Default: 30."),
    flag("--drain-timeout", _SECONDS, "SECONDS", "To finish requests after SIGTERM. Default: 30."),
]


@command(MODEL, *SERVER_FLAGS, *LOAD_FLAGS)
def serve(**values: Any) -> None:
    """Serve the OpenAI API, and a page to try the model in.

    \b
    tokenloom serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
        way_out = "Install Tokenloom's server extra: pip install '.[server]' in its folder"
        raise TokenloomError(f"The server needs {', '.join(missing)}. {way_out}")
    from tokenloom.server.config import ServerConfig
    from tokenloom.server.listener import listen, run, url_of

    config = ServerConfig(**given(SERVER_FLAGS, values))
    source = values["source"]
    name = config.served_name or (os.path.basename(os.path.abspath(source)) if os.path.exists(source) else source)
    config.check_exposure()
    with listen(config) as socket, load_from(values) as model:
        run(model, name, config, socket, lambda: _announce(name, url_of(socket)))


def _announce(name: str, url: str) -> None:
    write(f"Serving {name} at {url}\n")
    if sys.stderr.isatty():
        note(f"Open it in a browser, or give an OpenAI client the base URL {url}/v1. Ctrl-C stops it.", DIM)
