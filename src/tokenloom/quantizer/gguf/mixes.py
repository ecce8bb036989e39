"""The type that each tensor gets in each of llama.cpp's mixes, when it has an importance matrix."""

import re
from dataclasses import dataclass

# Each mix's usual type, and its number as `general.file_type`.
MIXES = {
    "Q2_K_S": ("Q2_K", 21), "Q2_K": ("Q2_K", 10),
    "Q3_K_S": ("Q3_K", 11), "Q3_K_M": ("Q3_K", 12), "Q3_K_L": ("Q3_K", 13),
    "IQ4_XS": ("IQ4_XS", 30), "IQ4_NL": ("IQ4_NL", 25), "Q4_0": ("Q4_0", 2),
    "Q4_K_S": ("Q4_K", 14), "Q4_K_M": ("Q4_K", 15),
    "Q5_K_S": ("Q5_K", 16), "Q5_K_M": ("Q5_K", 17),
    "Q6_K": ("Q6_K", 18), "Q8_0": ("Q8_0", 7),
}  # fmt: skip
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
USUAL_MIX = "Q4_K_M"
# For rows that are no multiple of a K type's 256.
_NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FLOATS = re.compile(r"(?<!\.weight)$|_norm|ffn_gate_inp|position_embd|conv(1d)?\.weight|per_layer_model_proj|indexer")


def is_quantised(name: str, shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) > 1 and not _FLOATS.search(name)


def fitted(kind: str, columns: int) -> str:
    """Returns the type that takes the place of one that cannot hold rows of this width."""
    return "F16" if columns % 32 else _NARROW.get(kind, kind) if columns % 256 else kind


def _is_favoured(index: int, count: int) -> bool:
    """The first and last eighths of the layers get more bits, and every third between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


@dataclass(frozen=True)
class Mix:
    """A mix for one model. `values` are the names of the tensors that give attention's values, in order."""

    name: str
    layers: int
    values: list[str]
    heads_per_key: int
    experts: int
    is_tied: bool

    def type_of(self, tensor: str) -> str:
        usual, (*place, part, _) = MIXES[self.name][0], tensor.split(".")
        if not place and (part == "output" or (self.is_tied and part.endswith("token_embd"))):
            return "Q8_0" if usual == "Q8_0" else "Q6_K"
        if part in ("attn_k_b", "attn_v_b"):  # small, and not calibrated
            return "Q8_0"
        if self.experts == 8 and (part == "attn_k" or tensor in self.values):
            return "Q8_0"
        if tensor in self.values:
            kind = self._of_values(self.values.index(tensor)) or usual
            return "Q5_K" if self.layers == 80 and self.heads_per_key > 1 and kind in ("Q3_K", "Q4_K") else kind
        if part.startswith("ffn_down"):
            return self._of_down(int(place[1])) or usual
        if part == "attn_output" and self.experts == 8:
            return usual if self.name in ("Q2_K_S", "Q3_K_L", "Q4_0", "Q6_K", "Q8_0") else "Q5_K"
        if part == "attn_output":
            return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.name, usual)
        return usual

    def _of_values(self, index: int) -> str | None:
        shared, favoured = self.heads_per_key >= 4, _is_favoured(index, len(self.values))
        return {
            "Q2_K_S": "Q4_K" if shared else None,
            "Q2_K": "Q4_K" if shared else "Q3_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if shared else None),
            "Q4_K_S": "Q5_K" if index < 4 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if favoured else None),
        }.get(self.name)

    def _of_down(self, layer: int) -> str | None:
        early = layer < self.layers // 8
        return {
            "Q2_K_S": "Q4_K" if early else None,
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if layer < self.layers // 16 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_0": "Q4_1" if early else None,
            "Q4_K_S": "Q5_K" if early else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(layer, self.layers) else None),
        }.get(self.name)
