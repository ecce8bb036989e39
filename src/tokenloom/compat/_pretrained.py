"""Transformers' model classes, and their `from_pretrained`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from tokenloom.compat._causal_lm import CausalLM
from tokenloom.compat._devices import DEFAULT_DEVICE, STRATEGIES
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source

_NO_EFFECT = ("low_cpu_mem_usage", "trust_remote_code", "use_safetensors", "attn_implementation")
_OWN = ("dtype", "torch_dtype", "device", "device_map", "revision")
_TYPES = ("auto", "float16", "bfloat16", "float32")
_WITH_WEIGHTS = ContextVar("with_weights", default=True)


@contextmanager
def init_empty_weights() -> Iterator[None]:
    """Stands in for accelerate's. A model that is loaded inside has its config, and no weights."""
    earlier = _WITH_WEIGHTS.set(False)
    try:
        yield
    finally:
        _WITH_WEIGHTS.reset(earlier)


class AutoModelForCausalLM(CausalLM):
    @classmethod
    def from_pretrained(cls, source: Source, **keywords: Any) -> Self:
        """Loads any format. A `dtype` of float32 asks for the exact precision."""
        checks.known_names(keywords, (*_OWN, *_NO_EFFECT))
        dtype = str(keywords.get("dtype") or keywords.get("torch_dtype") or "auto").removeprefix("torch.")
        place = keywords.get("device_map", keywords.get("device"))
        if isinstance(place, Mapping):
            place = place[""] if list(place) == [""] else checks.refuse("device_map", place, "one device, or 'auto'")
        return cls(
            source,
            DEFAULT_DEVICE if place is None else "auto" if place in STRATEGIES else place,
            weights=_WITH_WEIGHTS.get(),
            revision=keywords.get("revision"),
            exact=checks.one_of("dtype", dtype, _TYPES) == "float32",
        )


class LlamaForCausalLM(AutoModelForCausalLM):
    """The checkpoint decides the family."""


class BloomForCausalLM(AutoModelForCausalLM):
    """The checkpoint decides the family."""
