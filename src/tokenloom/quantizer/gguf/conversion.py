"""Turns a model in Transformers' or Meta's layout into an unquantised GGUF file."""

from dataclasses import replace
from pathlib import Path

from gguf import GGUFValueType

from tokenloom import models
from tokenloom.errors import CheckpointError
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import ResolvedSource
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.gguf.layout import float_entries
from tokenloom.quantizer.gguf.metadata import of_conversion
from tokenloom.quantizer.gguf.sameness import differences
from tokenloom.quantizer.gguf.writing import write_gguf
from tokenloom.quantizer.original import FloatModel

_INSTEAD = "Write a GPTQ folder instead"


class Conversion:
    """Making one refuses a model that is known not to fit, before anything is written."""

    def __init__(self, original: FloatModel) -> None:
        self._original, model, checkpoint = original, original.model, original.checkpoint
        family = models.family_for(checkpoint.config, checkpoint.weights.anew())
        if not (architecture := family.gguf_architecture(model)) or not model.attentions:
            raise CheckpointError(f"llama.cpp does not run this {family.model_type!r} model. {_INSTEAD}")
        if model.merge:
            raise CheckpointError(
                f"Tokenloom does not lay out {family.model_type!r} models for llama.cpp. Convert this one with "
                "llama.cpp's convert_hf_to_gguf.py, and name that file as the model"
            )
        self._tensors = float_entries(family, model, checkpoint.weights)
        self._metadata = of_conversion(original, family, architecture)

    @property
    def bytes(self) -> int:
        return sum(entry.nbytes for entry in self._tensors.values())

    def write(self, path: Path, progress: StepProgress) -> None:
        write_gguf(path, self._metadata, self._tensors, progress, {"general.sampling.top_k": [GGUFValueType.INT32]})

    def read(self, path: Path) -> FloatModel:
        """Reads the file that was written, and refuses it unless it describes the same model."""
        original, files = self._original, ResolvedSource(path.parent, path, None)
        try:
            checkpoint, model = read_native(files)
            lost = next(differences(original.model, model), None)
        except CheckpointError as error:
            lost = str(error).removeprefix(str(path)).lstrip(": ")
        if lost:
            raise CheckpointError(
                f"GGUF cannot hold this model as it is, so the file would give other answers ({lost}). {_INSTEAD}"
            )
        return replace(original, files=files, checkpoint=checkpoint, model=model, merged=frozenset())
