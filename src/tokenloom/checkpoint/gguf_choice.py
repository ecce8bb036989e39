"""Finds which of a folder's or a repository's GGUF files are models, and which of those a choice means."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from tokenloom.checkpoint.gguf_file import first_part, gguf_parts, read_gguf_file
from tokenloom.errors import CheckpointError

ASSISTANT = "gemma4-assistant"
_DRAFTERS = "mtp|eagle3|dflash|dspark"
# llama.cpp's names for image projectors and drafting heads.
_SIDECAR = re.compile(rf"mmproj|^({_DRAFTERS})-")
# A model may have one of these words in its name too, as one that keeps its drafting head often does.
_DOUBTFUL = re.compile(rf"(^|[-._/])({_DRAFTERS}|draft|assistant|lora|adapter|vocab)[-._/]")
_OTHER_TYPES = ("adapter", "imatrix", "mmproj")
_OTHER_ARCHITECTURES = ("clip", "eagle3", "dflash")
USUAL_TYPE = "Q4_K_M"  # as in llama.cpp and Ollama
_TYPE = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[it]?q|b?f|(?:mx|nv)?fp)(\d{1,2})\w*")


class SeveralModelsError(CheckpointError):
    """More than one GGUF file fits the choice, or there was no choice."""


def _may_be_model(name: str) -> bool:
    path = PurePosixPath(name.lower())
    is_matrix = "imatrix" in path.name and not re.search(r"q\d_|fp?(4|8|16|32)", path.name)
    is_hidden = any(part.startswith(".") for part in path.parts)  # such as the ._ files of macOS
    return path.suffix == ".gguf" and len(path.parts) < 3 and not (is_matrix or is_hidden or _SIDECAR.search(path.name))


def _candidates(files: Collection[str]) -> list[str]:
    """Lists the first part of each file whose name may be a model's."""
    return sorted({first_part(name) for name in files if _may_be_model(name)})


def has_gguf(files: Collection[str]) -> bool:
    return bool(_candidates(files))


def _holds_model(folder: Path, assistants_count: bool, name: str) -> bool | None:
    """Whether a file's header shows a model. None if it has not been downloaded, or is damaged."""
    try:
        file = read_gguf_file(path := folder / name)
    except CheckpointError:
        return None
    kind, architecture = map(file.metadata.get, ("general.type", "general.architecture"))
    if (
        kind in _OTHER_TYPES
        or architecture in _OTHER_ARCHITECTURES
        or (architecture == ASSISTANT and not assistants_count)
    ):
        return False
    # A vocabulary has no layers, and a drafting head has only one that follows the model's.
    return len(gguf_parts(path.name)) > 1 or any(each.startswith("blk.0.") for each in file.tensors)


def _is_shown_sidecar(holds_model: Callable[[str], bool | None], name: str) -> bool:
    """Whether the header confirms a doubt about the name. Such a file may be the only one of its type."""
    return _DOUBTFUL.search(name.lower()) is not None and holds_model(name) is False


def _models_among(holds_model: Callable[[str], bool | None], names: Sequence[str]) -> list[str]:
    """Keeps the models, by their headers. With no header, a doubtful name counts only if nothing else does."""
    if len(names) < 2:
        return list(names)
    verdicts = {name: holds_model(name) for name in names}
    possible = [name for name in names if verdicts[name] is not False]
    return [name for name in possible if verdicts[name] or not _DOUBTFUL.search(name.lower())] or possible


def gguf_models(folder: Path, files: Collection[str]) -> list[str]:
    """Lists the first part of each model among a folder's files."""
    holds_model = partial(_holds_model, folder, False)
    return [name for name in _candidates(files) if holds_model(name) is not False]


def _stem_and_bits(name: str) -> tuple[str, int]:
    """Returns a file's name without its type, part number and punctuation, and the type's bits."""
    name = PurePosixPath(name.lower()).name
    types = _TYPE.findall(name)
    return re.sub(r"mtp|mmproj|-\d{5}-of-\d{5}|gguf$|[-._]", "", _TYPE.sub("", name)), int(types[-1]) if types else 8


def _named_after(files: Collection[str], model: str, pattern: str, bits: int) -> list[str]:
    """Lists the parts of the file that goes with `model`, if any does. Of several, the nearest in `bits` wins.

    Where there are other models too, it must be named after this one.
    """
    stem = _stem_and_bits(model)[0]
    names = sorted({first_part(name) for name in files if re.fullmatch(rf"([^./][^/]*/)?{pattern}\.gguf", name, re.I)})
    found = {name: _stem_and_bits(name) for name in names}
    own = [name for name in found if found[name][0] == stem]
    if not own and all(_stem_and_bits(name)[0] == stem for name in _candidates(files)):
        own = names
    return gguf_parts(min(own, key=lambda name: abs(found[name][1] - bits))) if own else []


def choose_head(files: Collection[str], model: str) -> list[str]:
    return _named_after(files, model, "mtp-[^/]*", _stem_and_bits(model)[1])


def choose_projector(files: Collection[str], model: str) -> list[str]:
    return _named_after(files, model, r"(?!\.)[^/]*mmproj[^/]*", 16)


def choose_gguf(folder: Path, files: Collection[str], choice: str | None, where: object) -> list[str]:
    """Lists the parts of the one model that `choice`, a type or a name, means. `where` is for errors."""
    candidates = _candidates(files)
    if choice and choice in files and choice.endswith(".gguf") and choice not in candidates:  # such as a drafting head
        return gguf_parts(choice)
    # Assistants have repositories of their own, from which `draft_model` chooses.
    holds_model = partial(_holds_model, folder, all("assistant" in name.lower() for name in candidates))
    if choice is not None:
        word, end = re.escape(choice), r"((-\d{5}-of-\d{5})?\.gguf)?$"
        whole, last, inner = (
            [name for name in candidates if re.search(pattern, name, re.IGNORECASE)]
            for pattern in (f"^{word}{end}", f"(^|[-._/]){word}{end}", f"(^|[-._/]){word}[-./]")
        )
        typed = (name for name in sorted({*last, *inner}) if not _is_shown_sidecar(holds_model, name))
        models = _models_among(holds_model, whole or list(typed))
        matches = [name for name in models if name in last] or models  # the closest match wins
    else:
        matches = _models_among(holds_model, candidates)
    if len(matches) == 1:
        return gguf_parts(matches[0])
    if not (listed := matches or _models_among(holds_model, candidates)):
        raise CheckpointError(f"{where} has no GGUF files of a model" + (f" to choose {choice!r} from" * bool(choice)))
    problem = f"has no GGUF file for {choice!r}" if not matches else "has several GGUF files"
    raise (SeveralModelsError if matches else CheckpointError)(
        f"{where} {problem}. Add a colon and a type or a file's name, as in :Q4_K_M. "
        f"The choices are {', '.join(listed)}"
    )


def usual_gguf(folder: Path, files: Collection[str]) -> str | None:
    """Returns the first part of the one model of the usual type, if there is one. Unsloth's own mix comes second."""
    for among in ([name for name in files if f"UD-{USUAL_TYPE}" not in name.upper()], files):
        with suppress(CheckpointError):
            return choose_gguf(folder, among, USUAL_TYPE, folder)[0]
    return None
