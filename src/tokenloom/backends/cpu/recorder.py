"""Records the forward pass as a list of native operations."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom import _native
from tokenloom.backends.cpu.config import KernelConfig
from tokenloom.backends.cpu.packing import PackedMatrix, Rounding, stack
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.architecture import Attention, CacheKind, Experts, Indexer, Linear, Mlp, Norm, Recurrence, Update
from tokenloom.models.ngrams import NgramTable
from tokenloom.models.positions import DistanceBias, Rope, alibi_slopes
from tokenloom.system.mapping import reserve


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _key_bytes(dim: int, bits: int) -> int:
    """Returns the size of a cached key. Integers are padded, and have a scale. A value is always padded."""
    return 4 * dim if bits == 32 else _round_up(dim, _native.TILE_ROWS) * bits // 8 + 4


def _index_bytes(attention: Attention) -> int:
    """Returns an indexer's part of a page, which native/ops/indexer.h lays out."""
    if not (indexer := attention.indexer):
        return 0
    parts = indexer.dim, (attention.rotary.dim if attention.rotary else 0) + indexer.ratio * indexer.dim
    return 4 * _native.PAGE_TOKENS // indexer.ratio * sum(_round_up(part, _native.TILE_ROWS) for part in parts)


@dataclass(eq=False)
class Rows:
    """A float32 activation buffer, which gets its memory when the program is linked."""

    width: int
    wanted_only: bool
    data: memoryview | None = None
    pinned: bool = False  # it is written before a run or read after one, so no other buffer shares its memory

    @property
    def memory(self) -> memoryview:
        assert self.data is not None
        return self.data


@dataclass(eq=False)
class LayerCache:
    """One layer's part of every page, of every window page or of every recurrent state."""

    page_bytes: int
    kind: CacheKind
    window: int = 0
    data: memoryview | None = None

    def page(self, index: int, count: int = 1) -> memoryview:
        assert self.data is not None
        return self.data[index * self.page_bytes : (index + count) * self.page_bytes]


class Recorder:
    """Ops that record native operations. Nothing large is allocated until the program is linked.

    The matrices and caches that a `lender` already has are used in place, and are not listed here.
    """

    def __init__(self, config: KernelConfig, lender: "Recorder | None" = None) -> None:
        self._config = config
        self._lent_matrices = lender.matrices if lender else {}
        self._lent_caches = lender.caches if lender else {}
        self._ops: list[tuple[str, dict[str, Any]]] = []
        self._angles: dict[tuple[Rope, bool], Rows] = {}
        self.matrices: dict[Matrix, PackedMatrix] = {}
        self.vectors: list[array[float]] = []
        self._biases: dict[DistanceBias, array[float]] = {}
        self.caches: dict[Attention | Recurrence | tuple[int, ...], LayerCache] = {}
        self.ngram_rows: Rows | None = None  # to be filled before each run
        self.unread_bytes = 0  # of experts and named adapters, in a plain step of one token
        self.latent_width = 0  # of all a token's queries, in the widest layer of latent attention

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.bytes for matrix in self.matrices.values()) + sum(4 * len(each) for each in self.vectors)

    def _record(self, op: str, out: Rows, args: dict[str, Any]) -> Rows:
        self._ops.append((op, args | {"out": out}))
        return out

    def _matrix(self, matrix: Matrix) -> dict[str, Any]:
        if matrix in self._lent_matrices:
            return self._lent_matrices[matrix].args
        if matrix not in self.matrices:
            self.matrices[matrix] = PackedMatrix(matrix, self._config.rounding_of(matrix))
        return self.matrices[matrix].args

    def _vector(self, tensor: Tensor | None) -> "array[float] | None":
        if tensor is None:
            return None
        self.vectors.append(tensor.floats())
        return self.vectors[-1]

    def _norm(self, norm: Norm, width: int) -> dict[str, Any]:
        self.vectors.append(weight := norm.factors() or array("f", [1]) * width)
        args = {"weight": weight, "run": len(weight), "bias": self._vector(norm.bias)}
        args |= {"epsilon": norm.epsilon, "centred": norm.centred}
        if norm.groups == 1:
            return args
        assert not norm.bias
        run, whole = len(weight) // norm.groups, memoryview(weight)
        return {"run": run, "groups": [args | {"weight": whole[at : at + run]} for at in range(0, len(weight), run)]}

    def _product(self, parts: Sequence[Linear], activation: str, **options: Any) -> dict[str, Any]:
        matrices = [
            {"matrix": self._matrix(part.weight), "order": part.weight.order, "bias": self._vector(part.bias)}
            for part in parts
        ]
        if not options.get("gated"):
            stack([self.matrices[part.weight] for part in parts if part.weight in self.matrices])
        return {"parts": matrices, "exact": self._config.exact, "activation": activation, **options}

    def _expert(self, mlp: Mlp) -> dict[str, Any]:
        up = self._product(mlp.parts[:-1], mlp.activation, gated=mlp.gate is not None, limit=float(mlp.limit))
        return {"up": up, "down": self._product([mlp.down], "none")}

    def _indexer(self, indexer: Indexer) -> dict[str, Any]:
        norms = {name: self._norm(getattr(indexer, name), indexer.dim) for name in ("query_norm", "key_norm")}
        return vars(indexer) | norms

    def _angles_for(self, rotary: Rope, ahead: bool) -> Rows:
        if (rotary, ahead) not in self._angles:
            args = {"frequencies": rotary.frequencies(self._config.runtime.powers), "magnitude": float(rotary.gain)}
            args |= {"ahead": ahead, "axes": rotary.axes and array("i", rotary.axes)}
            self._angles[rotary, ahead] = self._record("angles", Rows(rotary.dim, False), args)
        return self._angles[rotary, ahead]

    def _bias_args(self, bias: DistanceBias) -> dict[str, Any]:
        reach = self._config.context_length + _native.TILE_ROWS
        if bias not in self._biases:
            self._biases[bias] = bias.by_head(reach)
        return {"biases": self._biases[bias], "bias_reach": reach}

    def _pages_for(self, attention: Attention, bits: int) -> LayerCache:
        """An encoder's layers keep nothing, so those of one shape take turns on the same pages."""
        if attention.source:
            return self._lent_caches.get(attention.source) or self.caches[attention.source]
        dim, config = attention.head_dim, self._config
        token_bytes = _key_bytes(dim, bits) + _key_bytes(_round_up(dim, _native.TILE_ROWS), bits)
        page_bytes = attention.key_heads * _native.PAGE_TOKENS * token_bytes + _index_bytes(attention)
        if attention.lookahead == "text":
            return self.caches.setdefault((attention.key_heads, dim, bits), LayerCache(page_bytes, "paged"))
        self.caches[attention] = LayerCache(page_bytes, config.cache_of(attention), config.window_of(attention))
        return self._lent_caches.get(attention) or self.caches[attention]

    def embed(self, table: Matrix, positions: Matrix | None) -> Rows:
        out = self._record("embed", Rows(table.packed_columns, False), {"table": self._matrix(table)})
        if positions:
            self._record("embed", out, {"table": self._matrix(positions), "by_position": True, "add": True})
        return out

    def segments(self, table: Matrix) -> Rows:
        args = {"table": self._matrix(table), "by_segment": True}
        return self._record("embed", Rows(table.packed_columns, False), args)

    def port(self, x: Rows, index: int) -> Rows:
        return self._record("port", x, {"index": index})

    def pool(self, x: Rows, mode: str) -> Rows:
        return self._record("pool", Rows(x.width, True), {"in": x, "pooling": mode})

    def ngrams(self, table: NgramTable) -> Rows:
        self.ngram_rows = Rows(table.width, False, pinned=True)
        return self.ngram_rows

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        args = {"in": x, "residual": residual, **self._norm(norm, x.width)}
        return self._record("norm", Rows(x.width, x.wanted_only), args)

    def linear(self, x: Rows, parts: Sequence[Linear], activation: str = "none", residual: Rows | None = None) -> Rows:
        out = Rows(sum(part.weight.shape[0] for part in parts), x.wanted_only)
        head = self._config.is_head(parts[0])
        args = {"in": x, "residual": residual, "head": head, **self._product(parts, activation)}
        return self._record("linear", out, args)

    def gated(self, x: Rows, gate: Linear, up: Linear, activation: str) -> Rows:
        out = Rows(up.weight.shape[0], x.wanted_only)
        return self._record("linear", out, {"in": x, **self._product([gate, up], activation, gated=True)})

    def updated(self, x: Rows, out: Rows, updates: Sequence[Update]) -> Rows:
        listed = [
            vars(each) | {"a": self._product([each.a], "none"), "b": self._product([each.b], "none")}
            for each in updates
        ]
        held = (self.matrices.get(part.weight) for each in updates for part in (each.a, each.b))
        self.unread_bytes += sum(matrix.bytes for matrix in held if matrix)
        return self._record("adapters", out, {"in": x, "updates": listed})

    def experts(self, x: Rows, scores: Rows, experts: Experts, residual: Rows | None = None) -> Rows:
        args = {
            "in": x,
            "scores": scores,
            "residual": residual,
            "experts": [self._expert(mlp) for mlp in experts.mlps],
            "chosen": experts.chosen,
            "normalised": experts.normalised,
            "scales": self._vector(experts.scales),
            "sigmoid": experts.sigmoid and vars(experts.sigmoid) | {"bias": self._vector(experts.sigmoid.bias)},
        }
        held = sum(self.matrices[part.weight].bytes for mlp in experts.mlps for part in mlp.parts)
        self.unread_bytes += held - held * experts.chosen // len(experts.mlps)
        return self._record("experts", Rows(x.width, x.wanted_only), args)

    def combine(
        self, x: Rows, activation: str = "none", times: Rows | None = None, plus: Rows | None = None, scale: float = 1.0
    ) -> Rows:
        args = {"in": x, "activation": activation, "times": times, "plus": plus, "scale": float(scale)}
        return self._record("combine", Rows((times or plus or x).width, x.wanted_only), args)

    def columns(self, x: Rows, start: int, count: int) -> Rows:
        return self._record("columns", Rows(count, x.wanted_only), {"in": x, "start": start})

    def reordered(self, x: Rows, columns: "array[int]") -> Rows:
        return self._record("columns", Rows(len(columns), x.wanted_only), {"in": x, "order": columns})

    def joined(self, left: Rows, right: Rows) -> Rows:
        out, skip = Rows(left.width + right.width, left.wanted_only), array("i", [-1])
        self._record("columns", out, {"in": left, "order": array("i", range(left.width)) + skip * right.width})
        return self._record("columns", out, {"in": right, "order": skip * left.width + array("i", range(right.width))})

    def attention(self, qkv: Rows, attention: Attention, wanted_only: bool) -> Rows:
        heads, dim, bits = attention.heads, attention.head_dim, self._config.cache_bits_of(attention)
        window, is_encoder = self._config.window_of(attention.source or attention), attention.lookahead == "text"
        norms = {"query": attention.query_norm, "key": attention.key_norm, "value": attention.value_norm}
        args = {
            "in": qkv,
            "heads": heads,
            "key_heads": attention.key_heads,
            "dim": dim,
            "scale": attention.scale,
            "indexer": attention.indexer and self._indexer(attention.indexer),
            "growth": attention.growth and attention.growth._asdict(),
            "interleaved": attention.interleaved,
            "gated": attention.gated,
            "values_are_keys": attention.values_are_keys,
            "borrows": attention.source is not None,
            "window": max(window - attention.ahead, 1) if window else None,
            "soft_cap": float(attention.soft_cap),
            "sinks": self._vector(attention.sinks),
            **{f"{name}_norm": norm and self._norm(norm, dim) for name, norm in norms.items()},
            "angles": self._angles_for(attention.rotary, attention.ahead) if attention.rotary else None,
            "slopes": alibi_slopes(heads, self._config.runtime.powers) if attention.alibi else None,
            "element_bytes": bits // 8,
            "cache": self._pages_for(attention, bits),
            "keeps_all_pages": is_encoder,
            "ahead": attention.lookahead and (window - 1 if is_encoder and window else _native.MAX_SIZE),
            "two_rotations": attention.rotary and attention.rotary.two_rotations,
            **(self._bias_args(attention.distance_bias) if attention.distance_bias else {}),
        }
        return self._record("attention", Rows(heads * dim, wanted_only), args)

    def _transposed(self, matrix: Matrix) -> Matrix:
        from tokenloom.backends.cpu.decoding import transposed  # it needs NumPy

        floats = transposed(matrix, self._config.runtime)
        self.matrices[floats] = PackedMatrix(floats, None if self._config.exact else Rounding(16))
        return floats

    def _per_head(self, x: Rows, matrices: Sequence[Matrix]) -> Rows:
        (rows, columns), heads = matrices[0].shape, [self._product([Linear(each)], "none") for each in matrices]
        args = {"in": x, "heads": heads, "columns": columns}
        return self._record("per_head", Rows(len(heads) * rows, x.wanted_only), args)

    def latent_attention(self, queries: Rows, key: Rows, attention: Attention, wanted_only: bool) -> Rows:
        latent, rotary, bits = attention.latent, attention.rotary, self._config.cache_bits_of(attention)
        assert latent
        assert rotary
        page_bytes = _native.PAGE_TOKENS * (_key_bytes(latent.rank, bits) + _key_bytes(rotary.dim, bits))
        self.caches[attention] = LayerCache(page_bytes, attention.cache)
        self.latent_width = max(self.latent_width, attention.heads * attention.head_dim)
        keys = [self._transposed(each) for each in latent.keys] if latent.keys_transposed else latent.keys
        args = {
            "in": self._per_head(queries, keys),
            "queries": queries,
            "key": key,
            "heads": attention.heads,
            "key_heads": 1,
            "dim": latent.rank,
            "scale": attention.scale,
            "paired": latent.paired,
            "key_norm": attention.key_norm and self._norm(attention.key_norm, latent.rank),
            "angles": self._angles_for(rotary, False),
            "element_bytes": bits // 8,
            "cache": self.caches[attention],
        }
        mixed = self._record("attention", Rows(attention.heads * latent.rank, wanted_only), args)
        return self._per_head(mixed, latent.values)

    def recur(self, inputs: Rows, mixer: Recurrence) -> Rows:
        history = _round_up(mixer.history * mixer.channels, _native.TILE_ROWS)
        heads, rows, columns = mixer.memory_shape
        floats = history + heads * rows * _round_up(columns, _native.DELTA_COLUMNS)
        self.caches[mixer] = LayerCache(4 * floats, mixer.cache)
        args = {"in": inputs, "states": self.caches[mixer], "taps": mixer.taps, **mixer.numbers}
        args |= {name: self._vector(tensor) for name, tensor in mixer.vectors.items()}
        args["norm"] = mixer.norm and self._norm(mixer.norm, columns)
        return self._record(mixer.kind, Rows(mixer.output_width, False), args)

    def wanted(self, x: Rows) -> Rows:
        return self._record("select", Rows(x.width, True), {"in": x})

    def sample(self, logits: Rows) -> None:
        self._ops.append(("sample", {"in": logits}))

    def link(self, tokens: int, wanted: int) -> _native.Program:
        """Builds the program for steps of up to so many rows, once matrices and caches have their data.

        A buffer is reused after its last reader.
        """
        uses = [dict.fromkeys(value for value in args.values() if isinstance(value, Rows)) for _, args in self._ops]
        last_use = {rows: index for index, used in enumerate(uses) for rows in used}
        spare: defaultdict[tuple[int, bool], list[Any]] = defaultdict(list)

        def resolve(value: object) -> object:
            if not isinstance(value, Rows):
                return value.data if isinstance(value, LayerCache) else value
            if value.data is None:
                size = 4 * value.width * (wanted if value.wanted_only else tokens)
                stack = spare[value.width, value.wanted_only]
                value.data = stack.pop() if stack and not value.pinned else reserve(size, "activations")
            return {"data": value.data, "width": value.width, "wanted_only": value.wanted_only}

        program = self._config.runtime.program()
        for index, (op, args) in enumerate(self._ops):
            program.add(op, {name: resolve(value) for name, value in args.items()})
            for rows in uses[index]:
                if last_use[rows] == index and not rows.pinned:
                    spare[rows.width, rows.wanted_only].append(rows.data)
        return program

    def unlink(self) -> None:
        """Lets go of the buffers and the caches, so that the program can be linked again at another size."""
        for _, args in self._ops:
            for value in args.values():
                if isinstance(value, Rows | LayerCache):
                    value.data = None
