"""Puts a LoRA adapter beside a model's matrices, which stay as they are."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from tokenloom.checkpoint.matrix import Encoding, Matrix, View
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import HEADS, Weights
from tokenloom.models import TOWERS
from tokenloom.models import architecture as arch
from tokenloom.models.architecture import Adapter, Architecture, Experts, Linear, Update
from tokenloom.models.lora.files import CONFIG, MERGE, Lora, LoraPair
from tokenloom.models.lora.saved_tables import Floats, widened, with_saved_tables
from tokenloom.models.recurrent import DeltaNet

_ROOT = re.compile(r"^((model|language_model|transformer|gpt_neox|backbone)\.)*")
_HOLDERS = (
    arch.Layer,
    arch.Attention,
    arch.Recurrence,
    arch.NgramInput,
    arch.Mlp,
    arch.MoeBlock,
    arch.LayerInput,
    arch.LayerEmbedding,
    arch.Latent,
    arch.HyperConnection,
)
_SHOWN = 3  # differences in a message


class _PairRows(NamedTuple):
    """The `rows` of a pair's output that go to a product's outputs from `start` on."""

    update: LoraPair
    rows: range
    start: int


def short_name(module: str) -> str:
    """Shortens a module's name to be the same with a head or without, and alone or in a multimodal model."""
    name = _ROOT.sub("", module).replace(".block_sparse_moe.", ".mlp.")  # Mixtral's files keep the older name
    name = name.replace(".self_attn.gate_proj", ".self_attn.g_proj")  # and so do LFM3's
    return HEADS[0] if name in HEADS else name


def _floats(tensor: Tensor) -> Floats:
    return widened(tensor.raw(), tensor.dtype)


def _never_run(model: Architecture) -> set[str]:
    """Names the K and V projections of layers that share a KV cache, which an adapter may hold all the same."""
    shared = [i for i, layer in enumerate(model.layers) if getattr(layer.mixer, "source", None)]
    return {f"layers.{i}.self_attn.{letter}_proj" for i in shared for letter in "kv"}


def _joined(blocks: Sequence[_PairRows], outputs: int) -> Adapter:
    """Joins pairs into one: a's stacked, and b's along a diagonal. Both are built only while being packed."""
    first, rank = blocks[0].update.a, sum(block.update.a.shape[0] for block in blocks)

    def build_b() -> Floats:
        b, column = np.zeros((outputs, rank), np.float32), 0
        for update, rows, start in blocks:
            own = _floats(update.b.rows(rows)) * np.float32(update.scale)
            b[start : start + len(rows), column : column + own.shape[1]] = own
            column += own.shape[1]
        return b

    def linear(shape: tuple[int, int], build: Callable[[], Floats]) -> Linear:
        def read(row: int, count: int) -> dict[str, View]:
            return {"floats": View.of(np.ascontiguousarray(build()[row : row + count]))}

        return Linear(Matrix(shape, Encoding("float32"), read, (first.file,), unrounded=True))

    a = linear((rank, first.shape[1]), lambda: np.concatenate([_floats(block.update.a) for block in blocks]))
    return Adapter(a, linear((outputs, rank), build_b))


def _update(block: _PairRows, index: int) -> Update:
    pair = _joined([block._replace(start=0)], len(block.rows))
    return Update(index, pair.a, pair.b, block.start)


class _Injector:
    """Rebuilds an Architecture with an adapter on each product that has one, and checks that every pair is used."""

    def __init__(self, model: Architecture, weights: Weights, lora: Lora, index: int | None) -> None:
        self._model, self._weights, self._lora, self._index = model, weights, lora, index
        text = {short_name(module): module for module in lora.updates if not re.match(TOWERS, module)}
        idle = _never_run(model)
        self._modules = {name: module for name, module in text.items() if name not in idle}
        self._used: set[str] = set()
        self._differences: dict[str, str] = {}
        self._done: dict[int, Any] = {}  # by identity: a layer that shares a cache names the layer that owns it

    def adapted(self) -> Architecture:
        old = self._model
        parts = {name: self._visit(getattr(old, name)) for name in ("layers", "layer_embedding", "head", "merge")}
        self._check()
        new = with_saved_tables(replace(old, **parts), self._weights, self._lora)
        if module := min(self._used & self._lora.left_out.keys(), default=None):
            self._lora.refuse(
                f"adapts {module!r}, which its {self._lora.left_out[module]} leaves out. Correct that field in {CONFIG}"
                ", or load the adapter with PEFT and save it again, which drops what is left out"
            )
        return new if self._index is None else replace(old, **parts)  # other requests need the model's own tables

    def _visit(self, node: Any) -> Any:
        if isinstance(node, Linear):
            return self._product([node])[0]
        if type(node) is tuple:  # a named one holds settings
            return self._product(node) if isinstance(node[0], Linear) else tuple(map(self._visit, node))
        if isinstance(node, Experts):
            return replace(node, router=self._visit(node.router))
        if not isinstance(node, _HOLDERS):
            return node
        if id(node) not in self._done:
            changes = {field.name: self._visit(getattr(node, field.name)) for field in fields(node)}
            self._done[id(node)] = new = replace(node, **changes)
            if isinstance(new, DeltaNet) and new.tiled and any(p.adapter or p.updates for p in new.linears):
                self._lora.refuse(
                    "adapts linear_attn, whose heads GGUF stores in another order. Use it with the model's "
                    "Transformers, GPTQ or AWQ folder"
                )
        return self._done[id(node)]

    def _origin(self, part: Linear) -> tuple[str, range, int]:
        """Returns the short name of a part's module, which of its rows the part is, and how many rows it has."""
        count, slices = part.weight.shape[0], self._weights.slices
        if own := slices.get(part.weight):
            return short_name(own.layer), own.rows, sum(len(s.rows) for s in slices.values() if s.layer == own.layer)
        name = HEADS[0] if part is self._model.head else self._weights.layers.get(part.weight, "")
        return short_name(name), range(count), count

    def _product(self, parts: Sequence[Linear]) -> tuple[Linear, ...]:
        blocks, outputs = [], 0
        for part in parts:
            name, rows, whole = self._origin(part)
            if (module := self._modules.get(name)) and self._fits(module, part.weight, whole):
                blocks.append(_PairRows(self._lora.updates[module], rows, outputs))
            outputs += len(rows)
        if not blocks:
            return tuple(parts)
        if self._index is None:
            return replace(parts[0], adapter=_joined(blocks, outputs)), *parts[1:]
        updates = [_update(block, self._index) for block in blocks]
        return replace(parts[0], updates=(*parts[0].updates, *updates)), *parts[1:]

    def _fits(self, module: str, matrix: Matrix, rows: int) -> bool:
        self._used.add(module)
        theirs, ours = list(self._lora.updates[module].shape), [rows, matrix.shape[1]]
        if theirs != ours:
            self._differences[module] = f"{module} is {theirs} in the adapter and {ours} in the model"
        return theirs == ours

    def _check(self) -> None:
        if not self._modules:
            self._lora.refuse("adapts no part of the text model. Leave <opt:adapter> unset")
        left = [module for module in self._modules.values() if module not in self._used]
        if experts := [module for module in left if "experts" in module.split(".")]:
            self._lora.refuse(f"adapts experts, such as {experts[0]!r}, which Tokenloom does not apply. {MERGE}")
        if latents := [module for module in left if module.endswith(".kv_b_proj")]:
            self._lora.refuse(f"adapts {latents[0]!r}, which latent attention never runs as one product. {MERGE}")
        absent = [
            f"{name} is {list(self._lora.updates[name].shape)} in the adapter and not in the model" for name in left
        ]
        if found := [*self._differences.values(), *absent]:
            more = f"; and {len(found) - _SHOWN} more differ" if len(found) > _SHOWN else ""
            base = self._lora.config.get("base_model_name_or_path")
            advice = f"It names {str(base)[:200]!r} as its base" if base else "Load the model that it was trained on"
            self._lora.refuse(f"is for another model: {'; '.join(found[:_SHOWN])}{more}. {advice}")


def adapt(model: Architecture, weights: Weights, lora: Lora, index: int | None = None) -> Architecture:
    """With an `index`, the adapter applies only to the sequences that choose it."""
    return _Injector(model, weights, lora, index).adapted()
