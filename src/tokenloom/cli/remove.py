"""`tokenloom remove`."""

from pathlib import Path

import click

from tokenloom.cli.command import command
from tokenloom.cli.flags import MODEL, switch
from tokenloom.errors import ArgumentError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.files import remove_file
from tokenloom.system.terminal import input_is_typed, note, write


@command(MODEL, switch("--yes", "Do not ask."))
def remove(source: str, yes: bool | None) -> int:
    """Delete a model from the Hugging Face cache.

    It lists the files, and asks first. Other programs that use that cache lose the model too.

    \b
    tokenloom remove HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from tokenloom.backends.cpu import weight_files
    from tokenloom.checkpoint.downloads import plan_removal
    from tokenloom.loading.pulling import check_hub_id

    check_hub_id(source)
    removal = plan_removal(source)
    packed = [
        file
        for file in weight_files.list_files()
        if file.source
        and Path(file.source).is_relative_to(removal.folder)
        and (removal.is_whole or any(Path(file.source).as_posix().endswith(f"/{name}") for name in removal.files))
    ]
    sizes = removal.files | {str(file.path): file.bytes for file in packed}
    note(f"This deletes {'all of' if removal.is_whole else 'from'} {removal.folder}:")
    for name, size in sizes.items():
        note(f"{format_bytes(size):>10}  {name}")
    total = format_bytes(sum(sizes.values()))
    if not (yes or input_is_typed()):
        raise ArgumentError("There is no terminal to ask in, so nothing was deleted. Give --yes")
    if not (yes or click.confirm(f"Delete {total}?", err=True)):
        note("Nothing was deleted")
        return 1
    removal.execute()
    for file in packed:
        remove_file(file.path)
    write(f"Deleted {source} ({total})\n")
    return 0
