"""Downloads a model or an adapter ahead of its use."""

from functools import partial
from pathlib import Path

from tokenloom.checkpoint import hub, hub_cache, ollama
from tokenloom.checkpoint.layout import AdapterError
from tokenloom.errors import ArgumentError, CheckpointError, literal
from tokenloom.loading.draft_heads import file_beside
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.routing import check_config
from tokenloom.loading.sources import is_local, resolve
from tokenloom.loading.towers import TowerSource
from tokenloom.models.lora.files import CONFIG, WEIGHTS


def check_hub_id(name: str) -> None:
    if name.startswith(ollama.PREFIX):
        raise ArgumentError(f"{literal(name)} is one of Ollama's models. Use the ollama command for it")
    if not hub.is_repository_id(name.partition(":")[0]):
        raise ArgumentError(f"{literal(name)} is not a hub id, such as owner/name or owner/name:Q8_0")


def pull(name: str, revision: str, ignore_own_code: bool) -> Path:
    """Fetches the files that loading would, at the revision's latest commit, and returns their folder."""
    check_hub_id(name)
    if is_local(name):
        raise ArgumentError(f"{literal(name)} is a path here, so there is nothing to download")
    try:
        files = resolve(name, revision, check_config=partial(check_config, None, ignore_own_code))
    except AdapterError:
        return _checked(name, revision, hub.fetch_adapter(name, CONFIG, WEIGHTS, revision))
    _checked(name, revision, files.folder)
    if files.layout[0] == "gguf":
        file_beside(LoadOptions(name), files)
        TowerSource(name, files, None).fetch()
    return files.folder


def _checked(name: str, revision: str, folder: Path) -> Path:
    """Loading makes do with an earlier copy when the hub cannot be reached. Pulling must say so."""
    if not (hub.was_fetched(folder) or hub_cache.COMMIT.fullmatch(revision)):
        raise CheckpointError(
            f"The hub could not be asked for the latest {literal(name)}. Check your connection and HF_HUB_OFFLINE. "
            "The copy that is here still loads"
        )
    return folder
