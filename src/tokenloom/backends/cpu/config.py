"""What a stage is built from. The torch back end takes it too, as it reads its weights through native code."""

from dataclasses import dataclass

from tokenloom.backends.cpu.packing import Rounding
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Architecture, Attention, CacheKind, Linear

HEAD_ROUNDING = Rounding(8)
SPLIT_HEAD_ROUNDING = Rounding(8, 64)  # its other columns are alike, and fewer scales pay for the outliers' bytes
HEAD_OUTLIER_ROUNDING = Rounding(16)
LONGEST_PICTURE = 1120  # in tokens, of a model whose picture tokens see one another
_LARGE_BIAS = (
    32  # from here on, the steps of a 16-bit cache are large enough to blur what the token adds to a key or value
)


def has_large_bias(attention: Attention) -> bool:
    """Whether a layer's queries, keys and values need float32 for the size of their biases, as Qwen2's first do."""
    biases = [part.bias.floats() for part in (attention.source or attention).qkv if part.bias]
    return any(max(max(bias), -min(bias)) >= _LARGE_BIAS for bias in biases)


@dataclass(frozen=True)
class KernelConfig:
    """How layers are held and computed."""

    runtime: Runtime
    exact: bool
    rounding: Rounding | None
    context_length: int
    cache_bits: int

    def window_of(self, attention: Attention) -> int:
        """Returns a layer's sliding window, or 0 if no text can outgrow it."""
        return attention.window if attention.window < self.context_length else 0

    def cache_of(self, attention: Attention) -> CacheKind:
        return "paged" if attention.cache == "windowed" and not self.window_of(attention) else attention.cache

    def cache_bits_of(self, attention: Attention) -> int:
        return 32 if has_large_bias(attention) else self.cache_bits

    def rounding_of(self, matrix: Matrix) -> Rounding | None:
        """Returns how a float matrix is quantised while loading, or None if it is left as it is."""
        return None if matrix.unrounded else self.rounding

    def is_head(self, part: Linear) -> bool:
        return False


@dataclass(frozen=True)
class BackendConfig(KernelConfig):
    """A model's description, and what the load options come to for it."""

    model: Architecture
    settings: object  # all that the matrices depend on besides their files

    @property
    def quantised(self) -> bool:
        return bool(self.rounding or self.model.typical_matrix.encoding.bits)

    @property
    def longest_block(self) -> int:
        if self.model.needs_whole_texts:
            return self.context_length
        return LONGEST_PICTURE if any(each.lookahead for each in self.model.attentions) else 0

    def is_head(self, part: Linear) -> bool:
        return part is self.model.head or bool(self.model.head_outliers and part is self.model.head_outliers.columns)

    def rounding_of(self, matrix: Matrix) -> Rounding | None:
        head = self.model.head and self.model.head.weight
        own = self.model.layer_embedding  # its table can outweigh all the layers
        if self.model.head_outliers and matrix is head:
            return SPLIT_HEAD_ROUNDING
        if matrix is head or (own and matrix is own.table):
            return HEAD_ROUNDING if self.quantised and not self.exact else None
        if self.model.head_outliers and matrix is self.model.head_outliers.columns.weight:
            return None if matrix.unrounded else HEAD_OUTLIER_ROUNDING
        return None if matrix in self.model.tables else super().rounding_of(matrix)
