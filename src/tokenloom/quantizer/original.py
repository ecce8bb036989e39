"""The model that is to be quantised."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenloom import models
from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import GgufFile, gguf_parts
from tokenloom.checkpoint.gguf_types import TYPES
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.packings import read_settings
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError
from tokenloom.loading.gguf_headers import check_model
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import ResolvedSource, Source, resolve
from tokenloom.models.architecture import Architecture, Linear, MoeBlock
from tokenloom.models.inventory import Inventory
from tokenloom.models.lora.merge import merged
from tokenloom.models.support import NotNativeError
from tokenloom.pipeline.prompts import PromptEncoder
from tokenloom.quantizer.floats import float_rows, float_runs, is_readable
from tokenloom.quantizer.model_folder import SMALL_FILES
from tokenloom.text.codec import Codec
from tokenloom.tokenizer import Tokenizer

_CHUNK_BYTES = 2**23
_QUANTISED = "is already quantised. Name the model that it was made from"
_EXPONENTS = {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}


def raw_chunks(tensor: Tensor) -> Iterator[npt.NDArray[Any]]:
    """Yields a tensor's raw values in row-major order. Only the current chunk takes up memory."""
    values = np.atleast_1d(tensor.raw())
    run = max(1, _CHUNK_BYTES * len(values) // max(1, values.nbytes))
    for first in range(0, len(values), run):
        yield np.ascontiguousarray(values[first : first + run])
        tensor.file.release()


def _is_finite(tensor: Tensor | Matrix) -> bool:
    if isinstance(tensor, Matrix):
        return all(np.isfinite(run).all() for run in float_runs(tensor))
    exponent = _EXPONENTS.get(tensor.dtype)
    return not exponent or not any((chunk & exponent == exponent).any() for chunk in raw_chunks(tensor))


@dataclass(frozen=True)
class FloatModel:
    files: ResolvedSource
    checkpoint: Checkpoint
    model: Architecture
    codec: Codec
    merged: frozenset[str] = frozenset()  # the names of the tensors that an adapter changed

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(PromptEncoder(self.codec, self.model.vocab_size))

    @cached_property
    def products(self) -> list[list[Matrix]]:
        """The matrices to quantise, in groups that share an input."""
        own = self.model.layer_embedding
        groups = [
            [part.weight for part in product if not part.weight.unrounded and part is not (own and own.projection)]
            for product in Inventory(self.model, self.model.parts[1:-1]).products
        ]
        return [group for group in groups if group]

    @cached_property
    def experts(self) -> list[list[Linear]]:
        """The experts' linear layers, for each MoE layer."""
        mixtures = (layer.mlp for layer in self.model.layers if isinstance(layer.mlp, MoeBlock))
        return [[part for mlp in each.experts.mlps for part in mlp.parts] for each in mixtures]

    @cached_property
    def matrices(self) -> list[Matrix]:
        return list(dict.fromkeys(matrix for product in self.products for matrix in product))

    @cached_property
    def layers(self) -> dict[str, list[Matrix]]:
        """The matrices in each quantised layer of the output, by its name, in the order of their rows."""
        layers, slices = dict[str, list[Matrix]](), self.checkpoint.weights.slices
        for matrix in sorted(self.matrices, key=lambda matrix: slices[matrix].rows.start if matrix in slices else 0):
            layers.setdefault(self.name(matrix), []).append(matrix)
        return layers

    @cached_property
    def small_files(self) -> list[Path]:
        """The tokenizer, template and licence files, which are copied as they are."""
        return sorted({path for pattern in SMALL_FILES for path in self.files.folder.glob(pattern) if path.is_file()})

    @property
    def paths(self) -> list[Path]:
        """Every file of the model that a run reads."""
        adapter = self.files.adapter_folder
        beside = [] if self.is_gguf else self.small_files
        own = sorted(path for path in adapter.iterdir() if path.is_file()) if adapter else []
        return [*dict.fromkeys([self.checkpoint.config.path, *self.weight_paths]), *beside, *own]

    @property
    def is_gguf(self) -> bool:
        return self.files.layout[0] == "gguf"

    @property
    def weight_paths(self) -> list[Path]:
        paths = self.files.layout[1]
        return [paths[0].with_name(name) for name in gguf_parts(paths[0].name)] if self.is_gguf else paths

    @cached_property
    def unchanged(self) -> dict[str, Tensor]:
        """The tensors that stay as they are. A second copy of a tied matrix is left out.

        Stacked experts are written one by one, and so are their biases.
        """
        weights = self.checkpoint.weights
        floats = set(Inventory(self.model, self.model.parts).matrices).difference(self.matrices)
        gone = {f"{layer}.weight" for matrix, layer in weights.layers.items() if matrix not in floats}
        gone |= {name for each in weights.slices.values() for name in (each.tensor, f"{each.tensor}_bias")}
        kept = {weights.full_name(name): tensor for name, tensor in self._tensors.items() if name not in gone}
        return kept | {
            f"{self.name(part.weight)}.bias": part.bias for each in self.experts for part in each if part.bias
        }

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: found for name, found in self.checkpoint.weights.stored().items() if isinstance(found, Tensor)}

    def name(self, matrix: Matrix) -> str:
        weights = self.checkpoint.weights
        return weights.full_name(weights.slices[matrix].layer if matrix in weights.slices else weights.layers[matrix])

    def check_finite(self) -> None:
        for name, tensor in self.checkpoint.weights.stored().items():
            if not _is_finite(tensor):
                self.checkpoint.weights.refuse(name, "holds NaN or infinity. Quantise an undamaged copy of the model")


def _check_format(as_gguf: bool, kind: str) -> None:
    if not as_gguf and kind != "transformers":
        what = "a GGUF file" if kind == "gguf" else "a checkpoint in Meta's layout"
        raise CheckpointError(
            f"This is {what}, which lacks the config "
            "and tokenizer that a GPTQ folder needs. Name an output that ends in .gguf, or the same model in "
            "Transformers' layout"
        )


def _check_config(folder: Path) -> None:
    config = Config.read(folder / names.CONFIG)
    if read_settings(config, folder).values:
        raise CheckpointError(f"{folder} {_QUANTISED}")
    models.family_of(config)


def _check_gguf(parts: list[GgufFile]) -> None:
    check_model(parts)
    kinds = (TYPES[each.type] for part in parts for each in part.tensors.values() if each.type in TYPES)
    if any(kind.blocks and kind.name != "Q8_0" for kind in kinds):
        raise CheckpointError(
            f"{parts[0].metadata.path.name} {_QUANTISED}, or add :BF16, :F16 or :Q8_0 to the repository's name"
        )


def _with_adapter(original: FloatModel) -> FloatModel:
    if not (lora := original.files.lora):
        return original
    checkpoint = original.checkpoint.with_generation_of(lora.config.path.parent)
    sums = merged(original.model, checkpoint.weights, lora, float_rows)
    checkpoint = replace(checkpoint, weights=checkpoint.weights.anew(sums))
    model = models.describe(checkpoint.config, checkpoint.weights)
    return replace(original, checkpoint=checkpoint, model=model, merged=frozenset(sums))


def read_float_model(
    source: Source,
    revision: str | None,
    ignore_own_code: bool = False,
    adapter: Source | None = None,
    as_gguf: bool = False,
) -> FloatModel:
    """Reads a model, and merges any adapter into it. `as_gguf` says what will be written."""
    try:
        check_format = partial(_check_format, as_gguf)
        files = resolve(
            source,
            revision,
            adapter=adapter,
            check_format=check_format,
            check_config=_check_config,
            check_gguf=_check_gguf,
        )
        check_format(files.layout[0])
        if files.layout[0] == "transformers":
            _check_config(files.folder)
        checkpoint, model = read_native(files, ignore_own_code)
    except NotNativeError as reason:
        raise CheckpointError(
            f"{reason.marked}. Only native families can be quantised: {', '.join(models.FAMILIES)}"
        ) from None
    if not model.head:
        raise CheckpointError(
            f"{checkpoint.weights.origin} embeds or reranks, and only models that generate are quantised. "
            "Load it with <opt:bits=8> instead"
        )
    stored = (each for each in checkpoint.weights.stored().values() if isinstance(each, Matrix))
    if not all(map(is_readable, [*Inventory(model, model.parts).matrices, *stored])):
        advice = ", or its GGUF file in floats or Q8_0" * (files.layout[0] == "gguf")
        raise CheckpointError(f"{checkpoint.weights.origin} {_QUANTISED}{advice}")
    return _with_adapter(FloatModel(files, checkpoint, model, files.read_codec(checkpoint.tokenizer)))
