"""Chooses a model's device and type, checks that it fits, and loads it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tokenloom import _native
from tokenloom.backends import Limits, Running, memory, placement
from tokenloom.backends.devices import AUTO, CPU, DISK, Where, is_gpu
from tokenloom.backends.torch.guard import Guard
from tokenloom.backends.transformers import weights
from tokenloom.backends.transformers.backend import TransformersBackend
from tokenloom.backends.transformers.caller import Caller
from tokenloom.backends.transformers.config import blaming, read_config, settle_window, unwrapped, yarn_reach
from tokenloom.backends.transformers.probe import Traits, find_traits
from tokenloom.backends.transformers.quiet import quietly
from tokenloom.backends.transformers.states import Store
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import ArgumentError, OutOfMemoryError
from tokenloom.inputs.sizes import format_bytes

_STEP_TOKENS = 512
_WORKING_BYTES = 256 * 2**20  # an estimate, as each family's code has its own needs
_MOST_STATES = 64  # by default, of those that take memory however short they are


def _quick_bfloat16() -> bool:
    """Without these instructions PyTorch reads a prompt several times slower in 16 bits than in 32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _split_budget(traits: Traits, pool: memory.Pool, context_length: int, cache_bytes: int | None) -> tuple[int, int]:
    """How many pages and states there may be. The part of a state that does not grow gets up to half of the budget."""
    fixed, states = traits.fixed_bytes, _native.MAX_SIZE if pool.page_bytes else _MOST_STATES
    if cache_bytes is not None and cache_bytes < fixed + pool.page_bytes:
        raise ArgumentError(
            f"<opt:cache_bytes> is {cache_bytes}, but this model needs at least {fixed + pool.page_bytes} for one "
            "sequence"
        )
    if cache_bytes is not None and cache_bytes > pool.spare:
        raise OutOfMemoryError(
            f"<opt:cache_bytes> is {format_bytes(cache_bytes)}, but only {format_bytes(max(pool.spare, 0))} of "
            f"{pool.name} "
            "is available beside the weights. Lower it, or leave it unset"
        )
    if fixed:
        room = min(pool.spare // 2, _MOST_STATES * fixed) if cache_bytes is None else cache_bytes
        states = max(room // (2 if pool.page_bytes else 1) // fixed, 1)
        pool = replace(pool, taken=pool.taken + states * fixed)
        memory.check_fit(pool)
    if not pool.page_bytes:
        return min(states * -(-context_length // memory.PAGE_TOKENS), _native.MAX_SIZE), states
    left = None if cache_bytes is None else max(cache_bytes - states * fixed, pool.page_bytes)
    return memory.cache_size([pool], context_length, left).pages, states


class Unloaded:
    """A model whose config has been read, and whose weights are still in their files."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Tensor],
        where: Where,
        exact: bool,
        context_length: int | None,
    ) -> None:
        self._origin: Path = checkpoint.weights.origin
        config = read_config(checkpoint.config)
        self._text_part = config.get_text_config(decoder=True) is not config
        config, self._tensors = unwrapped(config, tensors)
        with quietly(), blaming(checkpoint.config.path, "build this model"):
            self._empty = weights.skeleton(config)
            self.window, self.extends = settle_window(self._empty, context_length)
            self.reach = yarn_reach(self._empty)
            self.vocab_size = weights.vocab_size(self._empty)
        self.parameters = sum(each.numel() for each in self._empty.parameters())
        weights.check_size(self._origin, self.parameters, tensors)
        self._stored = weights.stored_type(self._origin, tensors)
        device = self._device(where, exact)
        self._dtype = self._type(device, where, exact)
        self.bits = 8 * self._dtype.itemsize
        self._room = self._pool(device, where, self._dtype)
        memory.check_fit(self._room)

    def _pool(self, device: str, where: Where, dtype: torch.dtype) -> memory.Pool:
        available = where.budget(device)
        way_out = "Raise <opt:max_memory>" if device in (where.budgets or ()) else "Free some"
        way_out += ", or use <opt:precision='fast'>" if dtype != self._stored else ""
        size = self.parameters * dtype.itemsize
        return memory.Pool(device, available, size + min(_WORKING_BYTES, 4 * size), 0, way_out)

    def _type(self, device: str, where: Where, exact: bool) -> torch.dtype:
        if exact:
            return torch.float32
        if is_gpu(device) or (self._stored == torch.bfloat16 and _quick_bfloat16()):
            return self._stored
        return torch.float32 if self._pool(device, where, torch.float32).spare > 0 else self._stored

    def _device(self, where: Where, exact: bool) -> str:
        if where.device_map is not None:
            layers = getattr(self._empty.config.get_text_config(decoder=True), "num_hidden_layers", 1)
            device, *others = set(placement.from_map(where.device_map, layers))
            if others or device == DISK:
                raise ArgumentError(
                    "<opt:device_map> cannot split a model on the transformers back end, or leave it on disk. "
                    "Set <opt:device>"
                )
            return device
        if where.device != AUTO:
            return where.device
        gpus = where.gpus()
        for gpu in gpus:
            if self._pool(gpu, where, self._type(gpu, where, exact)).spare > 0:
                return gpu
        if gpus:
            warnings.warn(
                "Running on the CPU: no one GPU has room for this model, and the transformers back end cannot split it",
                stacklevel=5,
            )
        return CPU

    def _probed(self, device: torch.device) -> Traits:
        with quietly(), blaming(self._origin, "load and run this model"):
            with torch.inference_mode(False):  # transformers loads on threads that are outside it
                model = weights.fill(self._empty, self._origin, self._tensors, self._dtype, device, self._text_part)
            return find_traits(Caller.of(model, device, self.vocab_size), self.window, self._origin)

    def load(self, threads: int, context_length: int, cache_bytes: int | None) -> Running:
        pool, guard = self._room, Guard(self._room.device, threads)
        traits = guard.run(partial(self._probed, guard.device), lambda: "while loading", pool.way_out)
        if not traits.caller.cache_name:
            warnings.warn(
                "This model has no cache that agrees with its own forward pass, so every token reads the whole text",
                stacklevel=3,
            )
        pool = replace(pool, page_bytes=memory.PAGE_TOKENS * traits.token_bytes)
        pages, states = _split_budget(traits, pool, context_length, cache_bytes)

        model = traits.caller.model
        rows = memory.step_rows(self.vocab_size, _STEP_TOKENS)
        # A draft would take its sequence out of the call that the others share.
        limits = Limits(_STEP_TOKENS, rows, pages, memory.PAGE_TOKENS, drafting_sequences=int(traits.plain))
        weight_bytes = sum(each.nbytes for each in model.parameters())
        store = Store(states, traits.plain, traits.chunks)
        return Running(
            backend=TransformersBackend(traits, guard, limits, store, weight_bytes - _looked_up_bytes(model)),
            name="transformers",
            device=pool.device,
            device_map={"": pool.device},
            kernels="torch",
            weight_bytes=weight_bytes,
            cache_bytes=pages * pool.page_bytes + states * traits.fixed_bytes,
            states=store,
        )


def _looked_up_bytes(model: torch.nn.Module) -> int:
    """Of the tables that are not also the head."""
    tables = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    matrices = {each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)}
    return sum(table.nbytes for table in tables - matrices)
