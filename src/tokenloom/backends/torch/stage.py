"""Runs steps of a model, or of some of its parts, in PyTorch."""

import math
import os
import warnings
from array import array
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from tokenloom.backends import Limits, Outcome, SlotKind, Step, Work
from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.devices import is_gpu, is_installed
from tokenloom.backends.stages import LOGIT_BYTES, PAGE_TOKENS, Stage, step_rows
from tokenloom.backends.torch import graphs, sampling
from tokenloom.backends.torch.batch import Batch, ragged
from tokenloom.backends.torch.constants import HeadParams, LatentParams, RecurrentParams
from tokenloom.backends.torch.guard import TorchGuard
from tokenloom.backends.torch.ops import DECODED_WEIGHTS, STATES, PagedLayer, StageTensors, TorchOps
from tokenloom.backends.torch.ranges import wide_results
from tokenloom.backends.torch.recurrent import State, state_bytes
from tokenloom.backends.torch.transfer import from_bytes, to_bytes
from tokenloom.backends.torch.weights import DeviceWeights, matrix_bytes
from tokenloom.errors import ArgumentError, TokenloomError
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes
from tokenloom.models.architecture import Attention, Experts
from tokenloom.models.forward import forward
from tokenloom.models.inventory import Inventory

T = TypeVar("T")
STEP_TOKENS = {"cpu": 512, "cuda": 2048}
_LOGIT_BYTES = {"cpu": LOGIT_BYTES, "cuda": 128 * 2**20}
_CUDA_BYTES = 256 * 2**20  # loaded kernels, cuBLAS's workspaces, tuning, and gaps between allocations
_LESS_MEMORY = (
    "Lower <opt:cache_bytes> or <opt:max_memory> to leave more room, or use fewer bits or <opt:device='auto'>"
)


def _before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _wants_triton(device: torch.device) -> bool:
    """Whether to use Triton: by default on GPUs from Ampere on, for which the tests compile the kernels."""
    asked = checks.one_of("TOKENLOOM_TRITON", os.environ.get("TOKENLOOM_TRITON") or "auto", ("auto", "0", "1"))
    installed = is_installed("triton")
    if asked != "1":
        capable = device.type == "cuda" and not torch.version.hip and not _before_ampere(device)
        return asked == "auto" and installed and capable
    if not installed or (device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1"):
        raise ArgumentError("TOKENLOOM_TRITON=1 needs Triton, and on the CPU also TRITON_INTERPRET=1")
    return True


def _working_type(config: BackendConfig, device: torch.device, narrow: bool) -> torch.dtype:
    """Returns the activations' type: float16 if quantised, as quantisers assume, and otherwise the weights' own."""
    if config.exact or not narrow:
        return torch.float32
    dtype: torch.dtype = getattr(torch, "float16" if config.quantised else config.model.typical_matrix.encoding.number)
    return torch.float16 if dtype == torch.bfloat16 and _before_ampere(device) else dtype


def _cache_shape(attention: Attention, pages: int) -> tuple[int, ...]:
    return 1 if attention.latent else 2, pages, PAGE_TOKENS, attention.key_heads, attention.head_dim


class TorchStage(Stage):
    name = "torch"

    def __init__(self, config: BackendConfig, device: str, parts: range) -> None:
        if config.cache_bits == 8:
            raise ArgumentError("<opt:cache_bits=8> is only for the native back end. Use 16 or 32, or the CPU")
        self._config, self.device, self._parts = config, device, parts
        self._guard = TorchGuard(device, config.runtime.threads)
        self.kernels = "triton" if _wants_triton(self._guard.device) else "torch"
        self._dtype = _working_type(config, self._guard.device, narrow=is_gpu(device) or self.kernels == "triton")
        self._inventory = held = Inventory(config.model, parts)
        self._ops: Callable[[StageTensors, Batch], TorchOps] = TorchOps
        self._graphs: graphs.Graphs | None = None

        kind, vocab_size = "cuda" if is_gpu(device) else "cpu", config.model.vocab_size
        multiplied = held.multiplied
        products = sum(matrix_bytes(config, matrix, self._dtype) for matrix in multiplied)
        products += sum(self._dtype.itemsize * matrix.size for matrix in held.per_head)
        products += sum(4 * vector.size for vector in held.vectors)
        self.decode_bytes = products - sum(map(self._unread_bytes, held.mixtures))
        named = (part.weight for update in held.updates for part in (update.a, update.b))
        self.decode_bytes -= sum(matrix_bytes(config, matrix, self._dtype) for matrix in named)
        tables = set(held.tables).difference(multiplied)
        self.weight_bytes = products + sum(matrix_bytes(config, table, None) for table in tables)
        self.window = max(map(config.window_of, held.attentions), default=0)
        self.page_bytes, self.window_page_bytes = self._page_bytes(windowed=False), self._page_bytes(windowed=True)
        self.state_bytes = sum(map(state_bytes, held.recurrents))
        self.step_tokens = STEP_TOKENS[kind]
        self.step_rows = step_rows(vocab_size, 512, _LOGIT_BYTES[kind])
        self.working_bytes = self._working_bytes(DECODED_WEIGHTS[kind])
        self.working_bytes += _CUDA_BYTES if self._guard.device.type == "cuda" else 0

    def _unread_bytes(self, experts: Experts) -> int:
        """Returns the bytes of an MoE layer's experts that one token does not read."""
        every = sum(matrix_bytes(self._config, part.weight, self._dtype) for mlp in experts.mlps for part in mlp.parts)
        return every - every * experts.chosen // len(experts.mlps)

    def _cached(self, windowed: bool) -> list[Attention]:
        """Returns the attention layers that own pages of the windowed KV cache, or of the full one."""
        kind = "windowed" if windowed else "paged"
        return [each for each in self._inventory.attentions if self._config.cache_of(each) == kind]

    def _page_bytes(self, windowed: bool) -> int:
        cached = self._cached(windowed)
        indexed = sum(4 * PAGE_TOKENS * each.indexer.dim for each in cached if each.indexer)
        return indexed + sum(math.prod(_cache_shape(each, 1)) * self._cache_type(each).itemsize for each in cached)

    def _cache_type(self, attention: Attention) -> torch.dtype:
        return torch.float32 if self._config.cache_bits_of(attention) == 32 else torch.float16

    def _working_bytes(self, decoded_weights: int) -> int:
        """Estimates the bytes for activations, a decoded matrix, logits (graphs' too), sampling and spare pages."""
        model = self._config.model
        heads = model.head, model.head_outliers and model.head_outliers.columns
        layers = [parts for parts in self._inventory.products if parts[0] not in heads]
        widest = max([model.width, *(sum(part.weight.shape[0] for part in parts) for parts in layers)])
        widest = max([widest, *(2 * each.heads * each.head_dim for each in self._inventory.attentions if each.latent)])
        largest = max([0, *(sum(part.weight.size for part in parts) for parts in layers)])
        decoding = max(2 * largest, 12 * min(decoded_weights, largest)) if self._config.quantised else 0
        logits = self.step_rows * model.vocab_size
        sampled = sampling.BYTES_PER_LOGIT * min(logits, sampling.CHUNK_LOGITS)
        mixers = self._inventory.recurrents
        recurring = max((80 * self.step_tokens * m.channels + 4 * STATES * state_bytes(m) for m in mixers), default=0)
        layer = max(10 * self.step_tokens * widest + decoding, recurring)
        carried = 4 * self.step_tokens * model.layer_embedding.table.shape[1] if model.layer_embedding else 0
        return max(layer + carried, sampled) + 8 * logits + self.page_bytes + self.window_page_bytes

    def load(self, limits: Limits) -> None:
        self.limits = limits
        sizes = format_bytes(self.weight_bytes), format_bytes(self.cache_bytes)
        self._guard.run(self._load, lambda: f"taking {sizes[0]} of weights and {sizes[1]} of cache", _LESS_MEMORY)
        if self.kernels == "triton":
            self._start_triton()

    def _load(self) -> None:
        config, held, limits, device = self._config, self._inventory, self.limits, self._guard.device
        weights, mixers = DeviceWeights(config, held, device, self._dtype), dict[Attention, PagedLayer]()
        for each in held.attentions:
            window = config.window_of(each)
            pages = (limits.window_pages if window else limits.pages) + 1  # the last is spare
            shape, dtype = _cache_shape(each, pages), self._cache_type(each)
            cache = mixers[each.source].cache if each.source else torch.empty(shape, dtype=dtype, device=device)
            latent = index = None
            if each.latent:
                latent = LatentParams.of(each.latent, config.runtime, device, self._dtype, config.rounding_of)
            if each.indexer:
                index = cache.new_empty(pages, PAGE_TOKENS, each.indexer.dim, dtype=torch.float32)
            mixers[each] = PagedLayer(cache, HeadParams.of(each, window, config.runtime.powers, device), latent, index)
        recurrents = {
            each: (RecurrentParams.of(each, device), State.zeros(each, limits.states, device))
            for each in held.recurrents
        }
        wide = wide_results(config.model, held, self._dtype)
        self._tensors = StageTensors(weights, mixers, self._dtype, wide, recurrents, config.runtime)

    def _start_triton(self) -> None:
        """Decodes a token, to compile, tune and capture. Triton can be there and fail, as without a C compiler."""
        device, limits, held = self._guard.device, self.limits, self._inventory
        filler = Work(array("i", [0]), array("i", [limits.pages]), 0, 1, 1, state_after=1)
        filler.window_pages = array("i", [limits.window_pages]) if self.window else None
        try:
            from tokenloom.backends.torch.triton_ops import TritonOps

            self._ops = TritonOps
            if not (held.mixtures or held.recurrents or held.per_head or self._config.model.merge) and (
                capture := graphs.capture_on(device)
            ):
                pages_each = min(self.limits.pages, -(-self._config.context_length // PAGE_TOKENS))
                self._graphs = graphs.Graphs(capture, pages_each, filler, device)
            hidden = memoryview(bytes(4 * self._config.model.residual_width)) if self._parts[0] else None
            self.advance([filler], hidden)
        except Exception as error:
            if isinstance(error, TokenloomError) or os.environ.get("TOKENLOOM_TRITON") == "1":
                raise
            warnings.warn(f"Triton failed, so plain PyTorch runs instead, much more slowly: {error}", stacklevel=6)
            self._ops, self._graphs, self.kernels = TorchOps, None, "torch"

    def _compute(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        return forward(self._ops(self._tensors, batch), self._config.model, self._parts, hidden)

    def _run(self, batch: Step, hidden: memoryview | None, conclude: Callable[[Tensor], T]) -> T:
        def call() -> T:
            device, x = self._guard.device, None
            if hidden is not None:
                x = (
                    from_bytes(hidden, torch.float32)
                    .view(-1, self._config.model.residual_width)
                    .to(device, non_blocking=True)
                )
            if self._graphs and self._graphs.suits(batch):
                return conclude(self._graphs.run(self._compute, batch, x))
            return conclude(self._compute(ragged(batch, device), x))

        def doing() -> str:
            tokens, depth = sum(work.count for work in batch), max(work.start + work.count for work in batch)
            return (
                f"on a step of {tokens} tokens, {depth} deep, beside {format_bytes(self.weight_bytes)} of weights and "
                f"{format_bytes(self.cache_bytes)} of cache"
            )

        return self._guard.run(call, doing, f"A shorter prompt may still run. {_LESS_MEMORY}")

    def advance(self, batch: Step, hidden: memoryview | None) -> memoryview:
        return self._run(batch, hidden, to_bytes)

    def step(self, batch: Step, hidden: memoryview | None = None) -> list[Outcome]:
        return self._run(batch, hidden, lambda logits: sampling.answer(logits, batch))

    def _slot(self, kind: SlotKind, slot: int) -> list[Tensor]:
        if kind == "recurrent":
            return [part[slot] for _, state in self._tensors.recurrents.values() for part in state]
        mixers = [self._tensors.mixers[each] for each in self._cached(kind == "windowed")]
        indexed = [mixer.index_keys[slot] for mixer in mixers if mixer.index_keys is not None]
        return [mixer.cache[:, slot] for mixer in mixers] + indexed

    def copy_window_page(self, source: int, target: int) -> None:
        self.copy_page(source, target, "windowed")

    def copy_page(self, source: int, target: int, kind: SlotKind = "paged") -> None:
        def copy() -> None:
            for old, new in zip(self._slot(kind, source), self._slot(kind, target), strict=True):
                new.copy_(old)

        if source != target:
            self._guard.run(copy, lambda: "copying a page", _LESS_MEMORY)

    def release(self, kind: SlotKind, slots: range) -> None:
        pass

    def read_slot(self, kind: SlotKind, slot: int) -> bytes:
        def read() -> bytes:
            parts = [part.flatten().view(torch.uint8) for part in self._slot(kind, slot) if part.numel()]
            return torch.cat(parts).cpu().numpy().tobytes() if parts else b""

        return self._guard.run(read, lambda: "copying a page", _LESS_MEMORY)

    def write_slot(self, kind: SlotKind, slot: int, data: memoryview) -> None:
        def write() -> None:
            rest = data
            for part in self._slot(kind, slot):
                part.copy_(from_bytes(rest[: part.nbytes], part.dtype).view(part.shape))
                rest = rest[part.nbytes :]

        self._guard.run(write, lambda: "copying a page", _LESS_MEMORY)
