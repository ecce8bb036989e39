"""`tokenloom pull`."""

from tokenloom.cli.command import command
from tokenloom.cli.flags import JSON, LOAD_FLAGS, MODEL
from tokenloom.system.terminal import write, write_json


@command(MODEL, *(each for each in LOAD_FLAGS if each.name in ("revision", "ignore_own_code")), JSON)
def pull(source: str, revision: str | None, ignore_own_code: bool | None, as_json: bool) -> None:
    """Download or update a model or an adapter from the hub.

    \b
    tokenloom pull HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from tokenloom.loading import pulling

    folder = pulling.pull(source, revision or "main", bool(ignore_own_code))
    if as_json:
        write_json({"name": source, "commit": folder.name, "folder": str(folder)})
    else:
        write(f"{source} is up to date in {folder}\n")
