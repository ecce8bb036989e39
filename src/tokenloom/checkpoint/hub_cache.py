"""The Hugging Face cache on this machine. Asking huggingface_hub about it would add 0.3 seconds to start-up."""

import contextlib
import json
import os
import re
from pathlib import Path
from urllib.parse import quote

from tokenloom.inputs.strict_json import json_or_none
from tokenloom.system.files import write_whole

COMMIT = re.compile(r"[0-9a-f]{40}")
# Folders in a repository's cache for our notes on each commit. The second, which earlier releases used, is only read.
_NOTES = ("tokenloom", ".no_exist")
_LISTING = "tokenloom-files.json"


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def _notes(snapshot: Path, folder: str = _NOTES[0]) -> Path:
    return snapshot.parent.parent / folder / snapshot.name


def _former_mark(revision: str) -> str:
    return f"tokenloom-was-{quote(revision, safe='')}"


def _current(root: Path, revision: str) -> Path | None:
    try:
        commit = revision if COMMIT.fullmatch(revision) else (root / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None
    return root / "snapshots" / commit


def snapshots(repository: str, revision: str) -> list[Path]:
    """Lists the snapshot that a branch or tag stands for here, and then those that it stood for, latest first."""
    root = cache_folder() / f"models--{repository.replace('/', '--')}"
    current, marks = _current(root, revision), []
    with contextlib.suppress(OSError, ValueError):
        found = (mark for folder in _NOTES for mark in root.glob(f"{folder}/*/{_former_mark(revision)}"))
        marks = sorted(found, key=os.path.getmtime, reverse=True)
    return [*filter(None, [current]), *(root / "snapshots" / mark.parent.name for mark in marks)]


def move_ref(snapshot: Path, revision: str) -> None:
    """Makes a branch or tag stand for this commit. The one before is remembered: it may hold files that this lacks."""
    root = snapshot.parent.parent
    if (former := _current(root, revision)) == snapshot:
        return
    with contextlib.suppress(OSError):  # the cache may be read-only
        if former:
            _notes(former).mkdir(parents=True, exist_ok=True)
            (_notes(former) / _former_mark(revision)).touch()
        (ref := root / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        write_whole(ref, [snapshot.name.encode()])


def noted_listing(snapshot: Path) -> list[str] | None:
    """Returns the names of all the commit's files, downloaded or not, or None unless Tokenloom fetched it."""
    for folder in _NOTES:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return [str(name) for name in json_or_none((_notes(snapshot, folder) / _LISTING).read_bytes())]
    return None


def note_listing(snapshot: Path, files: list[str]) -> None:
    with contextlib.suppress(OSError):
        _notes(snapshot).mkdir(parents=True, exist_ok=True)
        write_whole(_notes(snapshot) / _LISTING, [json.dumps(files).encode()])
