"""Reads a Rope from Transformers 4's `rope_theta` and `rope_scaling`, or from 5's `rope_parameters`."""

import math
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models.positions import LongRope, Rope
from tokenloom.models.support import check_fields, native_choice

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_ORIGINAL, _PART = "original_max_position_embeddings", "partial_rotary_factor"


def _log(value: float) -> float:
    """Returns a logarithm that is correctly rounded, and so the same on every CPU."""
    import decimal

    return float(decimal.Context(prec=40, traps=[]).ln(decimal.Decimal.from_float(value)))


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * _log(max(factor, 1))


def _llama3(rope: Config, plain: Rope, original: int) -> Rope:
    low, high = rope.number("low_freq_factor", default=1), rope.number("high_freq_factor", default=4)
    if high <= low:
        rope.refuse("high_freq_factor", "more than low_freq_factor")
    return replace(plain, factor=rope.number("factor", low=1e-3), ramp=(original, low, high))


def _yarn(rope: Config, plain: Rope, original: int, longest: int) -> Rope:
    factor = rope.number("factor", default=longest / original, low=1e-3)
    if plain.base == 1:
        rope.refuse("rope_theta", "more than 1")

    def index_turning(name: str, default: float) -> float:
        turns = rope.number(name, low=1e-6) if rope.get(name) else default
        return plain.dim * _log(original / (turns * math.tau)) / (2 * _log(plain.base))

    first, last = index_turning("beta_fast", 32), index_turning("beta_slow", 1)
    if rope.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, plain.dim - 1)
    above, below = rope.number("mscale", default=0), rope.number("mscale_all_dim", default=0)
    usual = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else yarn_gain(factor)
    stated = rope.number("attention_factor", default=usual)
    blended = (first, last + 0.001 * (first == last))
    return replace(plain, factor=factor, blended=blended, gain=stated, reach=round(factor * original))


def _longrope(rope: Config, plain: Rope, original: int, longest: int) -> Rope:
    short, long = (rope.numbers(name, plain.dim // 2, low=1e-3) for name in ("short_factor", "long_factor"))
    factor = max(rope.number("factor", default=longest / original), 1)
    gain = rope.number("attention_factor", default=math.sqrt(1 + _log(factor) / _log(max(original, 2))))
    return replace(plain, divisors=short, gain=gain, long_rope=LongRope(original, max(original, longest), long))


def read_rotary(
    config: Config, head_dim: int, context_length: int, rope: Config | None = None, *, partial: bool = False
) -> Rope:
    """Reads RoPE from `rope`, or else the config's own section. `partial` allows rotating only a head's start."""
    if rope is None:
        rope = rope_section(config)
        check_fields(rope, {"full_attention": (), "sliding_attention": ()})
    check_fields(rope, {"llama_4_scaling_beta": (0,), "short_mscale": (), "long_mscale": ()})
    kind = native_choice(rope, "rope_type", "type", among=_KINDS, default="default")
    base = rope.number("rope_theta", default=config.number("rope_theta", default=10000, low=1), low=1)
    holder = config if rope.get(_PART) is None else rope
    part = holder.number(_PART, default=1, high=1)
    if not partial and kind != "proportional":
        check_fields(holder, {_PART: (1,)})
    dim = head_dim if kind == "proportional" else int(head_dim * part)
    if dim % 2 or not dim:
        config.refuse("head_dim", "even" if part == 1 else f"even once multiplied by {_PART}")

    plain = Rope(dim, base)
    if kind == "default":
        return plain
    if kind == "linear":
        return replace(plain, factor=rope.number("factor", low=1e-3))
    if kind == "proportional":
        return replace(plain, factor=rope.number("factor", default=1, low=1e-3), turning=int(part * dim // 2))
    original = config.count(_ORIGINAL, default=rope.count(_ORIGINAL, default=context_length))
    if kind == "llama3":
        return _llama3(rope, plain, original)
    return (_yarn if kind == "yarn" else _longrope)(rope, plain, original, context_length)


def gguf_yarn_gain(metadata: Metadata, rope: ConfigFields, gain: float) -> ConfigFields:
    """Gives YaRN the gain that `mscale` and `mscale_all_dim` come to, unless the file states one outright."""
    if metadata.number("rope.scaling.yarn_attn_factor", default=1) > 1:
        return rope
    return rope | {"attention_factor": gain * metadata.number("rope.scaling.attn_factor", default=1)}
