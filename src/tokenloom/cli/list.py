"""`tokenloom list`."""

from datetime import date

from tokenloom.checkpoint.hub_cache import cache_folder
from tokenloom.cli.command import command
from tokenloom.cli.flags import JSON
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.terminal import write, write_json


@command(JSON)
def list(as_json: bool) -> None:
    """List the models in the Hugging Face cache.

    \b
    tokenloom list
    """
    from tokenloom.checkpoint.downloads import list_downloads

    models, folder = list_downloads(), cache_folder()
    if as_json:
        return write_json({"folder": str(folder), "models": models})
    if not models:
        return write(f"No models in {folder}. Get one with `tokenloom pull`\n")
    for each in models:
        write(f"{format_bytes(each.bytes):>10}  {date.fromtimestamp(each.modified)}  {each.format:<11}  {each.name}\n")
    write(f"{format_bytes(sum(each.bytes for each in models))} in {folder}\n")
