"""Finds a model's manifest in Ollama's folders."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from tokenloom.checkpoint.ollama import PREFIX
from tokenloom.errors import CheckpointError, literal

SERVICE_FOLDER = "/usr/share/ollama/.ollama/models"  # of the service that Ollama installs on Linux
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_MOST_LISTED = 40


def _folders() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(given))]
    return [Path(os.path.expanduser("~/.ollama/models")), *[Path(SERVICE_FOLDER)] * (sys.platform == "linux")]


def _in_full(name: str) -> str:
    """Returns the path of a name's manifest in lower case, as host/namespace/model/tag."""
    *place, last = name.lower().rpartition("//")[2].split("/")
    model, colon, tag = last.partition(":")
    return "/".join([*(_HOST, _NAMESPACE)[: max(2 - len(place), 0)], *place, model, tag if colon else _TAG])


def _shortest(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    place = [host, namespace] if host != _HOST else [namespace] if namespace != _NAMESPACE else []
    return f"{'/'.join([*place, model])}:{tag}"


def _manifests(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in folder.glob("manifests/*/*/*/[!.]*") if os.path.isfile(path))
    return []


def _is_barred(folder: Path) -> bool:
    try:
        os.listdir(folder / "manifests")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def find_manifest(name: str) -> Path:
    """Looks the name up among the manifests that are there, so that no name can lead out of the folder."""
    folders, wanted = _folders(), _in_full(name)
    manifests = [path for folder in folders for path in _manifests(folder)]
    for path in manifests:
        if "/".join(path.parts[-4:]).lower() == wanted:
            return path
    names = sorted({_shortest(path) for path in manifests})
    others = f", and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    found = f"It has {', '.join(names[:_MOST_LISTED])}{others}" if names else "It has no models there"
    advice = "Fetch it with `ollama pull`, or set OLLAMA_MODELS to the folder that holds it"
    if barred := next(filter(_is_barred, folders), None):
        advice = f"You may not read {barred}: join the group that owns it"
    places = " or ".join(map(str, folders))
    raise CheckpointError(literal(f"{PREFIX}{name:.400} is not among Ollama's models in {places}. {found}. {advice}"))
