"""`tokenloom cache`."""

import click

from tokenloom.cli.flags import JSON, switch
from tokenloom.cli.terminal import write, write_json
from tokenloom.units import format_bytes


@click.command(params=[switch("--clear", "Delete them. Models that are running are not affected."), JSON])
def cache(clear: bool | None, as_json: bool) -> None:
    """List or delete the packed weights of models too large for memory.

    \b
    tokenloom cache --clear
    """
    from tokenloom.backends.cpu import weight_files

    folder, files = weight_files.folder(), weight_files.list_files()
    for file in files if clear else ():
        file.path.unlink(missing_ok=True)
    if as_json:
        listed = [{"path": str(file.path), "bytes": file.bytes, "source": file.source} for file in files]
        write_json({"folder": str(folder), "files": listed, "cleared": bool(clear)})
        return
    write("".join(f"{format_bytes(file.bytes):>10}  {file.source or 'unfinished'}\n" for file in files))
    write(f"{format_bytes(sum(file.bytes for file in files))} {'deleted from' if clear else 'in'} {folder}\n")
