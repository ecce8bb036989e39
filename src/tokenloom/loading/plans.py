"""What the load options come to for one model, worked out before its weights are touched."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tokenloom import _native
from tokenloom.backends import Running
from tokenloom.backends.assembly import assemble
from tokenloom.backends.cpu import packing
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.devices import Where
from tokenloom.backends.setup import Setup
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW, Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import ArgumentError, TokenloomWarning, mention
from tokenloom.inputs import checks
from tokenloom.models.architecture import Architecture
from tokenloom.models.inventory import Inventory
from tokenloom.models.long_context import for_length, reach

if TYPE_CHECKING:
    from tokenloom.models.lora.files import Lora


@dataclass(frozen=True)
class Asked:
    where: Where
    runtime: Runtime
    exact: bool
    bits: int | None
    group_size: int | None
    cache_bytes: int | None
    cache_bits: int | None
    adapter: "Lora | None" = None


@dataclass(frozen=True)
class Plan:
    parameters: int
    vocab_size: int
    context_length: int
    bits: int
    group_size: int | None
    cache_bits: int
    load: Callable[[], Running]


def native(checkpoint: Checkpoint, model: Architecture, asked: Asked, context_length: int | None) -> Plan:
    """For the native and torch back ends."""
    settings: object = checkpoint.config.values
    if asked.adapter:
        from tokenloom.models.lora.apply import adapt

        model, settings = adapt(model, checkpoint.weights, asked.adapter), (settings, asked.adapter.config.values)
    model = for_length(model, context_length)
    rounding = _rounding(model.typical_matrix, asked.bits, asked.group_size)
    held = rounding or model.typical_matrix
    length = window(model.context_length, context_length, extends=not model.positions, longest=reach(model))
    cache_bits = asked.cache_bits or (32 if asked.exact else 16)
    setup = Setup(model, asked.runtime, asked.exact, rounding, length, asked.cache_bytes, cache_bits, settings)
    parameters, load = Inventory(model, model.parts).parameters, partial(assemble, setup, asked.where)
    return Plan(parameters, model.vocab_size, length, held.bits, held.group_size, cache_bits, load)


def through_transformers(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], asked: Asked, context_length: int | None
) -> Plan:
    from tokenloom.backends.transformers.assembly import Unloaded

    refuse_native_options(asked)
    model = Unloaded(checkpoint, tensors, asked.where, asked.exact, context_length)
    length = window(model.window, context_length, model.extends, model.reach)
    if asked.cache_bits not in (None, model.bits):
        raise ArgumentError(
            f"<opt:cache_bits> is {asked.cache_bits}, but the transformers back end keeps its cache as it does the "
            "weights, "
            f"here in {model.bits} bits. Leave it unset"
        )
    load = partial(model.load, asked.runtime.threads, length, asked.cache_bytes)
    return Plan(model.parameters, model.vocab_size, length, model.bits, None, model.bits, load)


def refuse_native_options(asked: Asked) -> None:
    if asked.adapter:
        raise ArgumentError(
            "The transformers back end takes no <opt:adapter>. Merge it into its model with PEFT, and load the result"
        )
    for name, value in (("bits", asked.bits), ("group_size", asked.group_size)):
        if value is not None:
            raise ArgumentError(
                f"{mention(name)} is {value}, but the transformers back end does not quantise. Leave it unset"
            )


def _rounding(stored: Matrix, bits: int | None, group_size: int | None) -> packing.Rounding | None:
    if stored.encoding.bits:
        for name, asked, actual in (("bits", bits, stored.bits), ("group_size", group_size, stored.group_size)):
            if asked not in (None, actual):
                raise ArgumentError(
                    f"{mention(name)} is {asked}, but this model is already quantised with {actual}. Leave it unset"
                )
        return None
    if bits is None:
        if group_size is not None:
            raise ArgumentError(
                "<opt:group_size> needs <opt:bits>: it is the number of weights that share a scale when rounded"
            )
        return None
    if bits not in packing.GRIDS:
        checks.refuse("bits", bits, "2, 3, 4 or 8")
    if group_size is None:
        return packing.Rounding(bits)
    if group_size != WHOLE_ROW and (not group_size or group_size % GROUP_MULTIPLE):
        checks.refuse("group_size", group_size, f"a multiple of {GROUP_MULTIPLE}, or -1 for whole rows")
    return packing.Rounding(bits, group_size)


def window(own: int, asked: int | None, extends: bool = True, longest: int = 0) -> int:
    """`longest` is a window beyond its `own` that the model is made for too."""
    if asked is None:
        return min(own, _native.MAX_SIZE)
    if asked > own and not extends:
        raise ArgumentError(f"<opt:context_length> is {asked}, but this model has learned only {own} positions")
    if asked > (longest := max(own, longest)):
        message = f"<opt:context_length> {asked} is past this model's window of {longest}: expect worse text there"
        warnings.warn(TokenloomWarning(message), stacklevel=4)
    return asked
