"""Records the forward pass as a list of native operations."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom import _native
from tokenloom.backends import Limits
from tokenloom.backends.cpu.memory import reserve
from tokenloom.backends.cpu.packing import PackedMatrix, Rounding
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.architecture import Attention, Linear, Norm
from tokenloom.models.positions import Rotary, alibi_slopes


@dataclass(eq=False)
class Rows:
    """Stands for a float32 buffer, which it is given when the program is linked."""

    width: int
    wanted_only: bool
    data: memoryview | None = None


@dataclass(eq=False)
class LayerCache:
    """Stands for one layer's part of every page."""

    page_bytes: int
    data: memoryview | None = None

    def page(self, index: int) -> memoryview:
        assert self.data is not None
        return self.data[index * self.page_bytes : (index + 1) * self.page_bytes]


class Recorder:
    """The Ops of the forward pass. Nothing large is allocated until the sizes are known and the program is linked."""

    def __init__(
        self, runtime: Runtime, exact: bool, cache_bits: int, rounding_of: Callable[[Matrix], Rounding | None]
    ) -> None:
        self._cache_bits = cache_bits
        self._runtime = runtime
        self._exact = exact
        self._rounding_of = rounding_of
        self._ops: list[tuple[str, dict[str, Any]]] = []
        self._angles: dict[Rotary, Rows] = {}
        self.matrices: dict[Matrix, PackedMatrix] = {}
        self.vectors: list[array[float]] = []
        self.caches: list[LayerCache] = []

    def _record(self, op: str, out: Rows, args: dict[str, Any]) -> Rows:
        self._ops.append((op, args | {"out": out}))
        return out

    def _matrix(self, matrix: Matrix) -> dict[str, Any]:
        if matrix not in self.matrices:
            self.matrices[matrix] = PackedMatrix(matrix, self._rounding_of(matrix))
        return self.matrices[matrix].args

    def _vector(self, tensor: Tensor | None) -> "array[float] | None":
        if tensor is None:
            return None
        self.vectors.append(tensor.floats())
        return self.vectors[-1]

    def _multiply(self, x: Rows, parts: Sequence[Linear], width: int, **options: Any) -> Rows:
        matrices = [
            {"matrix": self._matrix(part.weight), "order": part.weight.order, "bias": self._vector(part.bias)}
            for part in parts
        ]
        args = {"in": x, "parts": matrices, "exact": self._exact, **options}
        return self._record("linear", Rows(width, x.wanted_only), args)

    def _angles_for(self, rotary: Rotary) -> Rows:
        if rotary not in self._angles:
            args = {"frequencies": rotary.frequencies(self._runtime.powers)}
            self._angles[rotary] = self._record("angles", Rows(rotary.dim, False), args)
        return self._angles[rotary]

    def embed(self, table: Matrix, positions: Matrix | None) -> Rows:
        out = self._record("embed", Rows(table.shape[1], False), {"table": self._matrix(table)})
        if positions:
            self._record("embed", out, {"table": self._matrix(positions), "by_position": True, "add": True})
        return out

    def norm(self, x: Rows, norm: Norm) -> Rows:
        args = {"in": x, "weight": self._vector(norm.weight), "bias": self._vector(norm.bias)}
        return self._record(
            "norm", Rows(x.width, x.wanted_only), args | {"epsilon": norm.epsilon, "centred": norm.centred}
        )

    def linear(self, x: Rows, parts: Sequence[Linear], activation: str = "none", residual: Rows | None = None) -> Rows:
        width = sum(part.weight.shape[0] for part in parts)
        return self._multiply(x, parts, width, activation=activation, residual=residual)

    def gated(self, x: Rows, gate: Linear, up: Linear, activation: str) -> Rows:
        return self._multiply(x, [gate, up], up.weight.shape[0], activation=activation, gated=True)

    def attention(self, qkv: Rows, attention: Attention, wanted_only: bool) -> Rows:
        heads, dim = attention.heads, attention.head_dim
        padded_dim = -(-dim // _native.TILE_ROWS) * _native.TILE_ROWS
        token_bytes = (dim + padded_dim) * self._cache_bits // 8 + (8 if self._cache_bits == 8 else 0)  # two scales
        cache = LayerCache(attention.key_heads * _native.PAGE_TOKENS * token_bytes)
        self.caches.append(cache)
        args = {
            "in": qkv,
            "heads": heads,
            "key_heads": attention.key_heads,
            "dim": dim,
            "scale": attention.scale,
            "interleaved": attention.interleaved,
            "angles": self._angles_for(attention.rotary) if attention.rotary else None,
            "slopes": alibi_slopes(heads, self._runtime.powers) if attention.alibi else None,
            "element_bytes": self._cache_bits // 8,
            "cache": cache,
        }
        return self._record("attention", Rows(heads * dim, wanted_only), args)

    def wanted(self, x: Rows) -> Rows:
        return self._record("select", Rows(x.width, True), {"in": x})

    def sample(self, logits: Rows) -> None:
        self._ops.append(("sample", {"in": logits}))

    def link(self, limits: Limits) -> _native.Program:
        """Builds the program, once matrices and caches have their data. A buffer is reused after its last reader."""
        uses = [dict.fromkeys(value for value in args.values() if isinstance(value, Rows)) for _, args in self._ops]
        last_use = {rows: index for index, used in enumerate(uses) for rows in used}
        spare: defaultdict[tuple[int, bool], list[Any]] = defaultdict(list)

        def resolve(value: object) -> object:
            if not isinstance(value, Rows):
                return value.data if isinstance(value, LayerCache) else value
            if value.data is None:
                size = 4 * value.width * (limits.step_rows if value.wanted_only else limits.step_tokens)
                stack = spare[value.width, value.wanted_only]
                value.data = stack.pop() if stack else reserve(size, "activations")
            return {"data": value.data, "width": value.width, "wanted_only": value.wanted_only}

        program = self._runtime.program()
        for index, (op, args) in enumerate(self._ops):
            program.add(op, {name: resolve(value) for name, value in args.items()})
            for rows in uses[index]:
                if last_use[rows] == index:
                    spare[rows.width, rows.wanted_only].append(rows.data)
        return program
