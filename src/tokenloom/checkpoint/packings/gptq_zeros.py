"""How a GPTQ file stores its zero points, and what the file itself shows of that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenloom.checkpoint.packings.groups import WORDS, Values, unpack, words_for
from tokenloom.checkpoint.tensor import Tensor

BITS = (2, 3, 4, 8)
LATEST_GPTQMODEL, FIRST_GPTQMODEL = (7, 3, 2), (0, 0, 0)
# What GPTQModel subtracts from whole words of zeros. At 3 bits it is not one from each field.
_WORD_OFFSETS = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
_SAMPLED_LAYERS, _SAMPLED_OUTPUTS = 7, 128


def _pack(fields: Values, bits: int) -> Values:
    stream = (fields[..., None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(len(fields), -1)
    return np.packbits(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))), axis=1, bitorder="little").view(np.uint32)


@dataclass(frozen=True)
class ZeroFormat:
    """How zero points are stored: as they are in version 2, and less one in 1, in a way that depends on the writer."""

    v2: bool = False
    gptqmodel: tuple[int, ...] | None = None  # its release, if it was the writer
    bits: int | None = None  # of the model as a whole, which older releases used for every layer

    def zeros(self, words: Values, bits: int, outputs: int) -> Values:
        """Unpacks the true zero points, as [outputs, groups]."""
        if self.v2:
            return unpack(words, bits, outputs).T
        rule = self.bits if self.gptqmodel and self.gptqmodel < LATEST_GPTQMODEL and self.bits else bits
        if self.gptqmodel and (rule != 3 or self.gptqmodel < (7, 0, 0)):
            return unpack(words + np.resize(np.array(_WORD_OFFSETS[rule], np.uint32), words.shape[1]), bits, outputs).T
        if rule == bits:
            return np.asarray(unpack(words, bits, outputs) + np.uint8(1) & 2**bits - 1).T
        fields = unpack(words, rule, words.shape[1] * 32 // rule)
        return unpack(_pack(fields + np.uint8(1), rule), bits, outputs).T


class _LayerSample(NamedTuple):
    """The codes and zeros of a layer's first outputs."""

    codes: Values  # [words, outputs]
    zeros: Values  # [groups, words]
    bits: int

    def read_zeros(self, zero_format: ZeroFormat) -> Values:
        return zero_format.zeros(self.zeros, self.bits, self.codes.shape[1])


def _layers(tensors: Mapping[str, Tensor], most: int, outputs: int | None) -> Iterator[_LayerSample]:
    """Samples up to `most` layers, from all depths. One with impossible shapes is refused later, when taken."""
    names = sorted(name.removesuffix("qzeros") for name in tensors if name.endswith(".qzeros"))
    for name in names[:: max(1, -(-len(names) // most))]:
        codes, zeros = tensors.get(f"{name}qweight"), tensors[f"{name}qzeros"]
        if codes is None or not all(len(t.shape) == 2 and t.size and t.dtype in WORDS for t in (codes, zeros)):
            continue
        widths = [bits for bits in BITS if words_for(codes.shape[1], bits) == zeros.shape[1]]
        if len(widths) == 1:
            count = min(codes.shape[1], outputs or codes.shape[1])
            yield _LayerSample(codes.raw()[:, :count], zeros.raw()[:, : words_for(count, widths[0])], widths[0])
            codes.file.release()


def _mean_offset(layer: _LayerSample, zero_format: ZeroFormat) -> float | None:
    """Returns the mean of code - zero, or None unless the zeros follow the codes, as in a real quantisation."""
    codes = unpack(layer.codes.T, layer.bits, len(layer.codes) * 32 // layer.bits).mean(axis=1)
    zeros = layer.read_zeros(zero_format).mean(axis=1)
    if not codes.std() or not zeros.std() or np.corrcoef(codes, zeros)[0, 1] < 0.5:
        return None
    return float((codes - zeros).mean())


def _shows_borrowing(layer: _LayerSample) -> bool:
    """Detects GPTQModel, which borrows after a zero of 0 (all ones), where AutoGPTQ fills the rest of the word."""
    if layer.bits == 3:
        return False
    per_word = 32 // layer.bits
    full = unpack(layer.zeros, layer.bits, layer.zeros.shape[1] * per_word).reshape(-1, per_word) == 2**layer.bits - 1
    return bool((full[:, :-1] & ~full[:, 1:]).any())


def infer_zero_format(tensors: Mapping[str, Tensor], v1: ZeroFormat, *, symmetric_only: bool) -> ZeroFormat | None:
    """Infers the format of the zeros from the tensors, if it can. `v1` is version 1 as the file's writer stores it.

    In a symmetric file every zero is the middle code. In another, a layer's weights average close to nothing, and
    reading the wrong version moves every one of them by a whole step. At 8 bits a step is too small to tell: the
    means of gpt2's layers reach a whole one.
    """
    layers = list(_layers(tensors, _SAMPLED_LAYERS, _SAMPLED_OUTPUTS))
    candidates = v1, ZeroFormat(v2=True), ZeroFormat(gptqmodel=FIRST_GPTQMODEL)
    if len(layers) < 2:
        return None
    for zero_format in candidates:
        if all((layer.read_zeros(zero_format) == 2 ** (layer.bits - 1)).all() for layer in layers):
            return zero_format
    for zero_format in () if symmetric_only else candidates:
        offsets = (_mean_offset(layer, zero_format) for layer in layers if layer.bits < 8)
        if sum(offset is not None and abs(offset) < 0.45 for offset in offsets) > 0.7 * len(layers):
            return zero_format
    return None


def infer_version_1(tensors: Mapping[str, Tensor]) -> ZeroFormat:
    """Infers which kind of version 1 a file has, when it has come without its settings."""
    borrows = any(map(_shows_borrowing, _layers(tensors, len(tensors), None)))
    return ZeroFormat(gptqmodel=LATEST_GPTQMODEL if borrows else None)
