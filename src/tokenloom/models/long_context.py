"""Rotary scaling that depends on the length is fixed at load."""

from dataclasses import replace

from tokenloom.models.architecture import Architecture, Attention


def reach(model: Architecture) -> int:
    """The longest window that it is made for. A config that turns YaRN on often still states the original one."""
    rotaries = [layer.mixer.rotary for layer in model.layers if isinstance(layer.mixer, Attention)]
    return max([model.context_length, *(rotary.reach for rotary in rotaries if rotary)])


def for_length(model: Architecture, asked: int | None) -> Architecture:
    """LongRoPE keeps to its original window, unless more is asked for. That selects its long factors."""
    changed: dict[object, Attention] = {}
    window = model.context_length
    for mixer in (layer.mixer for layer in model.layers):
        if isinstance(mixer, Attention) and mixer.rotary and (longer := mixer.rotary.longer):
            if asked is None or asked <= longer.original:
                return model
            rotary, window = replace(mixer.rotary, divisors=longer.divisors, longer=None), longer.longest
            changed[mixer] = replace(mixer, rotary=rotary, source=changed.get(mixer.source))
    if not changed:
        return model
    layers = tuple(replace(layer, mixer=changed.get(layer.mixer, layer.mixer)) for layer in model.layers)
    return replace(model, layers=layers, context_length=window)
