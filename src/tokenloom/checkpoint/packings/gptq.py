"""GPTQ, as AutoGPTQ, GPTQModel, GPTQ-triton, BELLE and GPTQ-for-LLaMa write it. Shapes give each layer's format."""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import WHOLE_ROW, Encoding, Matrix, View
from tokenloom.checkpoint.packings import groups
from tokenloom.checkpoint.packings.gptq_zeros import BITS, ZeroFormat, infer_version_1, infer_zero_format
from tokenloom.checkpoint.packings.groups import WORDS, words_for
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import HEADS, Packing, Weights
from tokenloom.errors import CheckpointError

_LABELS = ("checkpoint_format", "format")


def _zero_format(settings: Config, bits: int | None, tensors: Mapping[str, Tensor], own: bool) -> ZeroFormat:
    """Finds how zero points are stored. The tensors decide if the settings do not, and must not contradict them."""
    label = settings.choice(*_LABELS, among=("gptq", "gptq_v2"), default="gptq")
    writer = re.search(
        r"gptqmodel:v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", str(settings.section("meta").get("quantizer")), re.I
    )
    release = tuple(int(part or 0) for part in writer.groups()) if writer else None
    v1 = ZeroFormat(gptqmodel=release, bits=bits) if own and settings.values else infer_version_1(tensors)
    stated, is_labelled = ZeroFormat(v2=True) if label == "gptq_v2" else v1, own and any(map(settings.get, _LABELS))
    shown = infer_zero_format(tensors, v1, symmetric_only=is_labelled)  # a mean is too weak to overrule the writer
    if shown and is_labelled and shown.v2 != stated.v2:
        raise CheckpointError(
            f"{settings.path}: checkpoint_format is {label!r}, but the way that the weights store their zeros "
            f"contradicts the config. If these files belong together, set it to {'gptq_v2' if shown.v2 else 'gptq'}"
        )
    return shown or stated


class Gptq(Packing):
    """Reads the layers of a file that holds `tensors`. `own_settings` says that the settings came with that file."""

    marks = ("qweight",)

    def __init__(self, settings: Config, tensors: Mapping[str, Tensor], own_settings: bool) -> None:
        self.indexed = any(name.endswith(".g_idx") for name in tensors)  # packers store it for every layer or for none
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
        self.zero_format = _zero_format(settings, self.bits, tensors, own_settings)

    def read(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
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
        zeros = partial(self.zero_format.zeros, stored.raw(), bits, outputs)
        centred = bool((zeros() == 2 ** (bits - 1)).all())
        if self.symmetric and not centred:
            weights.refuse(
                stored.name,
                f"contradicts the config: it says sym, but read as {'gptq_v2' if self.zero_format.v2 else 'gptq'} the "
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
    """Reads early GPTQ-for-LLaMa's layout: scale * code - zero, with one float of each for a row."""
    outputs = codes.shape[1]
    scales, zeros = (np.array(weights.take(f"{layer}.{n}", outputs, 1).floats())[:, None] for n in ("scales", "zeros"))

    def read(first: int, count: int) -> dict[str, View]:
        sides = {"scales": View.of(scales[first:][:count]), "offsets": View.of(-zeros[first:][:count])}
        return sides | {"words": View.from_row(codes.transposed(), first)}

    encoding = Encoding("float32", bits, groups.round_up(inputs), "minimum")
    return Matrix((outputs, inputs), encoding, read, (codes.file,), bits, group_size=WHOLE_ROW)
