"""AWQ's GEMM layout, in which a word holds one input's codes for eight outputs."""

import numpy as np

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.checkpoint.packings import groups
from tokenloom.checkpoint.packings.groups import WORDS, Values
from tokenloom.checkpoint.weights import Packing, Weights

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def _along_inputs(words: Values) -> Values:
    """Repacks [inputs, outputs / 8] as [outputs, inputs / 8], by transposing each square of 8 by 8 nibbles."""
    if len(words) % 8:
        words = np.pad(words, ((0, -len(words) % 8), (0, 0)))
    rows = [words[i::8].copy() for i in range(8)]
    for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        for low in (i for i in range(8) if not i & distance):
            differing = (rows[low] >> 4 * distance ^ rows[low + distance]) & mask
            rows[low + distance] ^= differing
            rows[low] ^= differing << 4 * distance
    return np.stack([rows[nibble] for nibble in _NIBBLE_OF_OUTPUT], axis=-1).reshape(len(rows[0]), -1).T


class Awq(Packing):
    marks = ("qweight",)

    def __init__(self, settings: Config, *_: object) -> None:
        for name in ("version", "checkpoint_format", "format"):
            if str(settings.get(name) or "gemm").lower() != "gemm":
                settings.refuse(name, "gemm, the one AWQ layout that Tokenloom reads")
        if settings.count("bits", "w_bit", default=4) != 4:
            settings.refuse("bits" if settings.get("bits") else "w_bit", "4")
        if settings.get("backend") in ("llm-awq", "llm_awq"):  # the other back ends only choose a kernel
            settings.refuse("backend", "one that uses the gemm layout, such as autoawq")
        self.group_sizes = [settings.get("group_size"), settings.get("q_group_size")]

    def read(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
        if outputs % 8:
            weights.refuse(layer, f"has {outputs} outputs, and AWQ packs them in eights")
        codes = weights.take(f"{layer}.qweight", inputs, outputs // 8, types=WORDS)
        scales = weights.take(f"{layer}.scales", None, outputs)
        count = scales.shape[0]
        stored = weights.take(f"{layer}.qzeros", count, outputs // 8, types=WORDS)
        layout = groups.find_groups(weights, layer, inputs, count, self.group_sizes, None)

        def zeros() -> Values:
            eights = groups.unpack(stored.raw(), 4, outputs).reshape(count, -1, 8)
            return eights[..., _NIBBLE_OF_OUTPUT].reshape(count, -1).T

        def words(first: int, rows: int) -> View:
            eights = codes.raw()[:, first // 8 : -(-(first + rows) // 8)]
            return View.of(_along_inputs(eights)[first % 8 :][:rows])

        files = [codes.file, stored.file]
        return groups.grouped_matrix((outputs, inputs), 4, layout, words, scales.transposed(), zeros, files)
