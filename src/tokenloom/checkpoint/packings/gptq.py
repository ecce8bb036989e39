"""GPTQ, as AutoGPTQ, GPTQModel, GPTQ-triton, BELLE and GPTQ-for-LLaMa write it. Shapes give each layer's format."""

import re
from functools import partial

import numpy as np

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW, Encoding, Matrix, View
from tokenloom.checkpoint.packings import groups
from tokenloom.checkpoint.packings.groups import WORDS, Values, unpack, words_for
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import HEADS, Weights

BITS = (2, 3, 4, 8)
# What GPTQModel subtracts from whole words of zeros. At 3 bits it is not one from each field.
_WORD_OFFSETS = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}


def _pack(fields: Values, bits: int) -> Values:
    stream = (fields[..., None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(len(fields), -1)
    return np.packbits(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))), axis=1, bitorder="little").view(np.uint32)


class Gptq:
    """A Packing. `indexed` says that the file stores g_idx, which packers do for every layer or for none."""

    def __init__(self, settings: Config, indexed: bool) -> None:
        self.indexed = indexed
        self.v2 = settings.choice("checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq") == "gptq_v2"
        settings.choice("pack_dtype", among=("int32",), default="int32")
        if settings.flag("is_marlin_format", default=False):
            settings.refuse("is_marlin_format", "false")
        if settings.get("rotation") or settings.get("adapter"):
            settings.refuse("rotation" if settings.get("rotation") else "adapter", "absent")
        self.bits = settings.get("bits") or settings.get("wbits")
        if self.bits not in (None, *BITS) or isinstance(self.bits, float):
            settings.refuse("bits" if settings.get("bits") else "wbits", "2, 3, 4 or 8")
        self.group_size = settings.get("group_size") or settings.get("groupsize")
        overrides = [value for value in settings.section("dynamic").values.values() if isinstance(value, dict)]
        self.mixed = any("bits" in override for override in overrides)
        self.symmetric = settings.flag("sym", default=False) and all(o.get("sym", True) for o in overrides)
        writer = re.search(
            r"gptqmodel:v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", str(settings.section("meta").get("quantizer")), re.I
        )
        self.gptqmodel = tuple(int(part or 0) for part in writer.groups()) if writer else None

    def zeros(self, stored: Tensor, bits: int, outputs: int) -> Values:
        """[outputs, groups]. Version 1 stores them less one, in a way that depends on who wrote the file."""
        words = stored.raw()
        if self.v2:
            return unpack(words, bits, outputs).T
        rule = self.bits if self.gptqmodel and self.gptqmodel < (7, 3, 2) and self.bits else bits
        if self.gptqmodel and (rule != 3 or self.gptqmodel < (7, 0, 0)):
            return unpack(words + np.resize(np.array(_WORD_OFFSETS[rule], np.uint32), words.shape[1]), bits, outputs).T
        if rule == bits:
            return np.asarray(unpack(words, bits, outputs) + np.uint8(1) & 2**bits - 1).T
        fields = unpack(words, rule, words.shape[1] * 32 // rule)
        return unpack(_pack(fields + np.uint8(1), rule), bits, outputs).T

    def __call__(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix | None:
        if f"{layer}.qweight" not in weights:
            return None
        codes = weights.take(f"{layer}.qweight", None, outputs, types=WORDS)
        likeliest_first = sorted(BITS, key=lambda bits: bits != self.bits)  # a few inputs fill a word at any width
        bits = groups.bits_from_words(weights, codes.name, codes.shape[0], inputs, likeliest_first)
        if self.bits not in (None, bits) and not self.mixed and not layer.endswith(HEADS):
            weights.refuse(codes.name, f"holds {bits}-bit codes, but the config says {self.bits} bits")
        if f"{layer}.zeros" in weights:
            return _with_float_zeros(weights, layer, codes, bits, inputs)

        scales = weights.take(f"{layer}.scales", None, outputs)
        count = scales.shape[0]
        stored = weights.take(f"{layer}.qzeros", count, words_for(outputs, bits), types=WORDS)
        index = weights.take(f"{layer}.g_idx", inputs, types=("int32", "int64")) if self.indexed else None
        layout = groups.find_groups(weights, layer, inputs, count, [self.group_size], index)
        zeros = partial(self.zeros, stored, bits, outputs)
        centred = bool((zeros() == 2 ** (bits - 1)).all())
        if self.symmetric and not centred:
            weights.refuse(
                stored.name,
                f"contradicts the config: it says sym and {'gptq_v2' if self.v2 else 'gptq'}, but read that way the "
                f"zeros are not all {2 ** (bits - 1)}. Correct its checkpoint_format, or its sym if the zeros vary",
            )
        return groups.grouped_matrix(
            (outputs, inputs),
            bits,
            layout,
            lambda first, count: View.from_row(codes.transposed(), first),
            scales.transposed(),
            None if centred else zeros,
            [codes.file, stored.file],
        )


def _with_float_zeros(weights: Weights, layer: str, codes: Tensor, bits: int, inputs: int) -> Matrix:
    """Early GPTQ-for-LLaMa: scale * code - zero, one of each per row."""
    outputs = codes.shape[1]
    scales, zeros = (np.array(weights.take(f"{layer}.{n}", outputs, 1).floats())[:, None] for n in ("scales", "zeros"))

    def read(first: int, count: int) -> dict[str, View]:
        sides = {"scales": View.of(scales[first:][:count]), "offsets": View.of(-zeros[first:][:count])}
        return sides | {"words": View.from_row(codes.transposed(), first)}

    encoding = Encoding("float32", bits, -(-inputs // GROUP_MULTIPLE) * GROUP_MULTIPLE, "minimum")
    return Matrix((outputs, inputs), encoding, read, (codes.file,), bits, group_size=WHOLE_ROW)
