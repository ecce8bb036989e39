"""Assembles the transformers back end: chooses a device and a type, checks that the model fits, and loads it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from tokenloom import _native
from tokenloom.backends import Limits
from tokenloom.backends.devices import AUTO, CPU, DISK, is_gpu
from tokenloom.backends.stages import PAGE_TOKENS, step_rows
from tokenloom.backends.torch.guard import TorchGuard
from tokenloom.backends.transformers import weights
from tokenloom.backends.transformers.backend import TransformersBackend
from tokenloom.backends.transformers.config import read_config, settle_window, unwrapped, yarn_reach
from tokenloom.backends.transformers.probe import Features, find_features
from tokenloom.backends.transformers.quiet import quietly
from tokenloom.backends.transformers.runner import ModelRunner
from tokenloom.backends.transformers.states import CacheStore
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import ArgumentError
from tokenloom.loading import memory, placement
from tokenloom.loading.options import LoadOptions

_STEP_TOKENS = 512
_WORKING_BYTES = 256 * 2**20  # an estimate, as each family's code has its own needs
_MOST_STATES = 64  # by default, of those that take memory however short they are


def _quick_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them PyTorch's prefill is several times slower in 16 bits."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


class TransformersAssembly:
    """A transformers model that is built and placed, but has no weights yet. Its public names are `Assembly`'s."""

    group_size = None

    def __init__(self, options: LoadOptions, checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> None:
        self._options, self._origin = options, checkpoint.weights.origin
        config = read_config(checkpoint.config)
        self._text_part = config.get_text_config(decoder=True) is not config
        config, self._tensors = unwrapped(config, tensors)
        with quietly(checkpoint.config.path, "build this model"):
            self._empty = weights.skeleton(config)
            self._own_window, extends = settle_window(self._empty, options.context_length)
            reach = yarn_reach(self._empty)
            self.vocab_size = weights.vocab_size(self._empty)
        self.parameters = sum(each.numel() for each in self._empty.parameters())
        weights.check_size(self._origin, self.parameters, tensors)
        self._stored = weights.stored_type(self._origin, tensors)
        device = self._choose_device()
        self.device_map, self._dtype = {"": device}, self._choose_type(device)
        self.bits = self.cache_bits = 8 * self._dtype.itemsize
        self._pool = self._memory(device, self._dtype)
        memory.check_fit(self._pool)
        self.context_length = options.context_window(self._own_window, extends, reach)
        if options.cache_bits not in (None, self.bits):
            raise ArgumentError(
                f"<opt:cache_bits> is {options.cache_bits}, but the transformers back end keeps its cache as it does "
                f"the weights, here in {self.bits} bits. Leave it unset"
            )

    def _memory(self, device: str, dtype: torch.dtype) -> memory.DeviceMemory:
        available, size = placement.budget(self._options, device), self.parameters * dtype.itemsize
        advice = "Raise <opt:max_memory>" if device in self._options.budgets else "Free some"
        advice += ", or use <opt:precision='fast'>" if dtype != self._stored else ""
        return memory.DeviceMemory(device, available, size + min(_WORKING_BYTES, 4 * size), 0, advice)

    def _choose_type(self, device: str) -> torch.dtype:
        if self._options.exact:
            return torch.float32
        if is_gpu(device) or (self._stored == torch.bfloat16 and _quick_bfloat16()):
            return self._stored
        return torch.float32 if self._memory(device, torch.float32).spare > 0 else self._stored

    def _choose_device(self) -> str:
        if (device_map := self._options.device_map) is not None:
            layers = getattr(self._empty.config.get_text_config(decoder=True), "num_hidden_layers", 1)
            device, *others = set(placement.from_map(device_map, layers))
            if others or device == DISK:
                raise ArgumentError(
                    "<opt:device_map> cannot split a model on the transformers back end, or leave it on disk. "
                    "Set <opt:device>"
                )
            return device
        if self._options.device != AUTO:
            return self._options.device
        gpus = placement.auto_gpus(self._options)
        for gpu in gpus:
            if self._memory(gpu, self._choose_type(gpu)).spare > 0:
                return gpu
        if gpus:
            warnings.warn(
                "Running on the CPU: no one GPU has room for this model, and the transformers back end cannot split it",
                stacklevel=5,
            )
        return CPU

    def _load_and_probe(self, device: torch.device) -> Features:
        with quietly(self._origin, "load and run this model"):
            with torch.inference_mode(False):  # transformers loads on threads that are outside it
                model = weights.fill(self._empty, self._origin, self._tensors, self._dtype, device, self._text_part)
            return find_features(ModelRunner.of(model, device, self.vocab_size), self._own_window, self._origin)

    def _split_budget(self, features: Features) -> tuple[int, int]:
        """Returns the numbers of pages and states. The fixed part of the states gets up to half the budget."""
        context_length, cache_bytes = self.context_length, self._options.cache_bytes
        pool = replace(self._pool, page_bytes=PAGE_TOKENS * features.token_bytes)
        fixed, states = features.fixed_bytes, _native.MAX_SIZE if pool.page_bytes else _MOST_STATES
        if cache_bytes is not None and cache_bytes < fixed + pool.page_bytes:
            raise ArgumentError(
                f"<opt:cache_bytes> is {cache_bytes}, but this model needs at least {fixed + pool.page_bytes} for one "
                "sequence"
            )
        memory.check_cache_fits(pool, cache_bytes or 0, share=cache_bytes or 0)
        if fixed:
            room = min(pool.spare // 2, _MOST_STATES * fixed) if cache_bytes is None else cache_bytes
            states = max(room // (2 if pool.page_bytes else 1) // fixed, 1)
            pool = replace(pool, taken=pool.taken + states * fixed)
            memory.check_fit(pool)
        if not pool.page_bytes:
            return min(states * -(-context_length // PAGE_TOKENS), _native.MAX_SIZE), states
        left = None if cache_bytes is None else max(cache_bytes - states * fixed, pool.page_bytes)
        return memory.cache_size([pool], context_length, left).pages, states

    def load(self) -> TransformersBackend:
        pool, guard = self._pool, TorchGuard(self._pool.device, self._options.thread_count)
        features = guard.run(partial(self._load_and_probe, guard.device), lambda: "while loading", pool.advice)
        if not features.runner.cache_name:
            warnings.warn(
                "This model has no cache that agrees with its own forward pass, so every token reads the whole text",
                stacklevel=4,
            )
        pages, states = self._split_budget(features)
        rows = step_rows(self.vocab_size, _STEP_TOKENS)
        # A draft would take its sequence out of the call that the others share.
        limits = Limits(_STEP_TOKENS, rows, pages, PAGE_TOKENS, drafting_sequences=int(features.plain))
        return TransformersBackend(features, guard, limits, CacheStore(states, features.plain, features.chunks))
