"""Lays out a model's tensors as llama.cpp has them, by the tables that read them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import HEADS, Weights
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, MoeBlock
from tokenloom.models.family import Family
from tokenloom.models.inventory import Inventory
from tokenloom.models.lora.saved_tables import widened
from tokenloom.models.recurrent import DeltaNet, Mamba2
from tokenloom.quantizer.floats import float_runs, raw_rows
from tokenloom.quantizer.gguf.writing import NUMBERS, GgufEntry

_IN_A_LAYER = re.compile(r"(?:.*?\.)?(?:layers|h)\.(\d+)\.(.*)")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


@dataclass(frozen=True)
class _Part:
    """A matrix or a vector, and what the converter does to it. `rows` and `columns` list those to write, in turn."""

    source: Matrix | Tensor
    shape: tuple[int, ...]
    rows: Sequence[int] | None = None
    columns: Sequence[int] | None = None
    plus: float = 0.0
    negated_exponential: bool = False
    as_float32: bool = True

    @property
    def number(self) -> str:
        return "float32" if self.as_float32 or isinstance(self.source, Tensor) else self.source.encoding.number

    def chunks(self) -> Iterator[npt.NDArray[Any]]:
        source = self.source
        runs: Iterator[npt.NDArray[Any]]
        if isinstance(source, Tensor):
            values = widened(source.raw(), source.dtype) + np.float32(self.plus)
            runs = iter([-np.exp(values) if self.negated_exponential else values])
        elif self.as_float32:
            runs = float_runs(source)
        else:
            runs = (raw_rows(source, count, views["floats"]) for count, views in source.chunks())
        if self.rows is not None:
            runs = iter([np.concatenate(list(runs))[list(self.rows)]])
        return (np.ascontiguousarray(run if self.columns is None else run[:, list(self.columns)]) for run in runs)


def _tiled(mixer: DeltaNet, count: int, each: int) -> list[int]:
    """Reorders the value heads, of `each` rows, that end so many: from runs for a key head to rounds of them all."""
    first = count - mixer.value_heads * each
    heads = np.arange(first, count).reshape(mixer.key_heads, -1, each).swapaxes(0, 1)
    return [*range(first), *heads.flatten().tolist()]


def _changes(family: Family, model: Architecture) -> dict[object, dict[str, Any]]:
    """Returns the fields of each part that is not written just as it is."""
    inventory, conversions = Inventory(model, model.parts), family.gguf_conversions
    changes: dict[object, dict[str, Any]] = {}

    def change(source: object, **fields: Any) -> None:
        changes.setdefault(source, {}).update(fields)

    for norm in inventory.norms:
        change(norm.weight, plus=norm.offset * conversions.norm_offset_added)
    for mixer in inventory.recurrents:
        change(mixer.convolution, shape=(mixer.channels, mixer.taps))
        if isinstance(mixer, Mamba2) and mixer.norm:
            change(mixer.rates, shape=(mixer.heads, 1), negated_exponential=True)
            change(mixer.skips, shape=(mixer.heads, 1))
            change(mixer.norm.weight, shape=(mixer.groups, mixer.output_width // mixer.groups))
        if isinstance(mixer, DeltaNet):
            change(mixer.rates, negated_exponential=True)
        if isinstance(mixer, DeltaNet) and conversions.value_heads_tiled:
            qkv, gates, *small = (part.weight for part in mixer.inputs)
            for wide in (qkv, gates, mixer.convolution):
                change(wide, rows=_tiled(mixer, wide.shape[0], mixer.value_dim))
            for narrow in (*small, mixer.rates, mixer.decay_bias):
                change(narrow, rows=_tiled(mixer, mixer.value_heads, 1))
            change(mixer.output.weight, columns=_tiled(mixer, mixer.output_width, mixer.value_dim))
    return changes


def _sources(model: Architecture, weights: Weights) -> dict[str, Matrix | Tensor]:
    """Lists what the model uses under Transformers' names, with stacked experts one by one."""
    inventory = Inventory(model, model.parts)
    used = set(inventory.matrices)
    halved = {own.layer for own in weights.slices.values()}
    found: dict[str, Matrix | Tensor] = {
        f"{layer}.weight": matrix for matrix, layer in weights.layers.items() if matrix in used or layer in halved
    }
    for mix in (layer.mlp for layer in model.layers if isinstance(layer.mlp, MoeBlock)):
        for part in (part for mlp in mix.experts.mlps for part in mlp.parts if part.weight in weights.slices):
            found[f"{(layer := weights.slices[part.weight].layer)}.weight"] = part.weight
            found |= {f"{layer}.bias": part.bias} if part.bias else {}
    stacks = {name for own in weights.slices.values() for name in (own.tensor, f"{own.tensor}_bias")}
    vectors = {name: each for name, each in weights.taken.items() if len(each.shape) != 2 and name not in stacks}
    biases = set(inventory.vectors)  # one of zeros may be stored for a layer that has none
    return found | {name: each for name, each in vectors.items() if each in biases or not name.endswith(".bias")}


class _Namer:
    def __init__(self, family: Family, model: Architecture) -> None:
        self._family, has_experts = family, bool(gguf_keys.experts(model))
        self._outside = {theirs: ours for ours, theirs in family.tensor_names.items()} | dict.fromkeys(HEADS, "output")
        # Of two names for a tensor the first wins, but a shared expert has its own only beside other experts.
        ranked = sorted(family.layer_names.items(), key=lambda item: ("_shexp" in item[0]) != has_experts)
        self._within = {theirs: ours for ours, theirs in reversed(ranked)}

    def __call__(self, name: str) -> tuple[str | None, int]:
        """Returns a tensor's name in GGUF, if it has one, and its place in a stack of experts."""
        if not (match := _IN_A_LAYER.fullmatch(name)):
            *_, module, suffix = name.split(".")
            return f"{self._outside[module]}.{suffix}" if module in self._outside else None, 0
        own = match[2]
        for pattern, usual in self._family.gguf_spellings.items():
            own = re.sub(pattern, usual, own)
        expert = _EXPERT.search(own)
        stem, dot, suffix = (own := _EXPERT.sub("{}", own)).rpartition(".")
        if own not in self._within and stem not in self._within:
            return None, 0
        ours = self._within.get(own) or self._within[stem] + dot + suffix
        return f"blk.{match[1]}.{ours.replace('ffn_norm', self._family.gguf_mlp_norm)}", int(expert[0] if expert else 0)


def _entry(parts: list[_Part], stacked: bool) -> GgufEntry:
    if len({part.number for part in parts}) > 1:
        parts = [replace(part, as_float32=True) for part in parts]
    shape = (len(parts),) * stacked + parts[0].shape
    return GgufEntry(NUMBERS[parts[0].number], shape, lambda: chain.from_iterable(part.chunks() for part in parts))


def _latents(model: Architecture) -> Iterator[tuple[str, GgufEntry]]:
    for index, layer in enumerate(model.layers):
        if latent := getattr(layer.mixer, "latent", None):
            for letter, heads in ("k", latent.keys), ("v", latent.values):
                parts = [_Part(head, head.shape, as_float32=False) for head in heads]
                yield f"blk.{index}.attn_{letter}_b.weight", _entry(parts, stacked=True)


def float_entries(family: Family, model: Architecture, weights: Weights) -> dict[str, GgufEntry]:
    """Returns every tensor of the model's GGUF file. Vectors and routers are float32, as llama.cpp needs."""
    name_of, changes, sources = _Namer(family, model), _changes(family, model), _sources(model, weights)
    for half, own in weights.slices.items():
        if own.tensor == f"{own.layer}.weight" and not name_of(own.tensor)[0]:  # GGUF has these halves apart
            sources.pop(own.tensor, None)
            sources[f"{own.layer.rpartition('.')[0]}.{'up' if own.rows.start else 'gate'}_proj.weight"] = half
    stacks: dict[str, dict[int, _Part]] = {}
    for name, source in sources.items():
        stored, expert = name_of(name)
        if not stored:
            weights.refuse(name, "has no place in a GGUF file of this family")
        is_small = isinstance(source, Tensor) or source.unrounded or source is model.positions
        part = replace(_Part(source, source.shape, as_float32=is_small), **changes.get(source, {}))
        if ordered := family.gguf_row_orders.get(stored.split(".")[-2]):
            attention = gguf_keys.widest_attention(model)
            heads = attention.key_heads if "key" in ordered[1] else attention.heads
            part = replace(part, rows=np.argsort(ordered[0](source.shape[0], heads)).tolist())
        stacks.setdefault(stored, {})[expert] = part
    entries = {
        name: _entry([parts[index] for index in sorted(parts)], "_exps." in name and not name.endswith(".scale"))
        for name, parts in stacks.items()
    }
    for name, values in gguf_keys.rope_tensors(model).items():
        entries[f"{name}.weight"] = GgufEntry(
            NUMBERS["float32"], (len(values),), partial(iter, [np.array(values, np.float32)])
        )
    entries |= _latents(model)
    return dict(sorted(entries.items(), key=lambda item: int(item[0].split(".")[1]) if item[0][:4] == "blk." else -1))
