"""`tokenloom cache`."""

import contextlib
from pathlib import Path

from tokenloom.cli.command import command
from tokenloom.cli.flags import JSON, switch
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.files import is_locked, open_shared, remove_file
from tokenloom.system.host import cache_folder
from tokenloom.system.terminal import note, write, write_json


@command(switch("--clear", "Delete them. Running models are not affected."), JSON)
def cache(clear: bool | None, as_json: bool) -> None:
    """List or delete the files of packed weights.

    A model too large for memory keeps its weights in one. The Hugging Face cache of downloads is left alone.

    \b
    tokenloom cache --clear
    """
    from tokenloom.backends.cpu import weight_files

    folder, files = cache_folder(), weight_files.list_files()
    if clear:
        files = [file for file in files if _delete(file.path, finished=file.source is not None)]
    if as_json:
        listed = [{"path": str(file.path), "bytes": file.bytes, "source": file.source} for file in files]
        write_json({"folder": str(folder), "files": listed, "cleared": bool(clear)})
    elif files:
        write("".join(f"{format_bytes(file.bytes):>10}  {file.source or 'unfinished'}\n" for file in files))
        write(f"{format_bytes(sum(file.bytes for file in files))} {'deleted from' if clear else 'in'} {folder}\n")
    else:
        write(f"No packed weights {'to delete ' if clear else ''}in {folder}\n")


def _delete(path: Path, *, finished: bool) -> bool:
    """Deletes a file and returns True, unless a model that is loading still holds its lock."""
    with contextlib.suppress(FileNotFoundError), open_shared(path) as file:
        if not finished and is_locked(file):
            note(f"Kept {path.name}: a model that is loading is still writing it.")
            return False
        remove_file(path)
        return True
    return False
