"""Fixes, at load, the kinds of RoPE scaling that depend on the context length."""

from dataclasses import replace

from tokenloom.models.architecture import Architecture, Attention


def reach(model: Architecture) -> int:
    """Returns the longest context that a model is made for. With YaRN, a config often states the original one."""
    rotaries = [layer.mixer.rotary for layer in model.layers if isinstance(layer.mixer, Attention)]
    return max([model.context_length, *(rotary.reach for rotary in rotaries if rotary)])


def for_length(model: Architecture, asked: int | None) -> Architecture:
    """Switches a LongRoPE model to its long factors, if more than its original context is asked for."""
    changed: dict[object, Attention] = {}
    window = model.context_length
    for mixer in (layer.mixer for layer in model.layers):
        if isinstance(mixer, Attention) and mixer.rotary and (long_rope := mixer.rotary.long_rope):
            if asked is None or asked <= long_rope.original:
                return model
            rotary, window = replace(mixer.rotary, divisors=long_rope.divisors, long_rope=None), long_rope.longest
            changed[mixer] = replace(mixer, rotary=rotary, source=changed.get(mixer.source))
    if not changed:
        return model
    layers = tuple(replace(layer, mixer=changed.get(layer.mixer, layer.mixer)) for layer in model.layers)
    return replace(model, layers=layers, context_length=window)
