"""The description of a model that every back end runs. Matrices are [outputs, inputs]."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.ngrams import NgramTable
from tokenloom.models.positions import DistanceBias, Rope

CacheKind: TypeAlias = Literal["paged", "windowed", "recurrent", "none"]


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None
    adapter: "Adapter | None" = None  # in a tuple of parts, the first has one for all their outputs
    updates: "tuple[Update, ...]" = ()  # likewise
    bounds: tuple[float, float, float, float] | None = None  # in a tower: the least and most input, and then output


@dataclass(frozen=True)
class Adapter:
    """LoRA: adds `b(a(x))` to a product. The forward pass does this, so a back end sees only more products."""

    a: Linear
    b: Linear


@dataclass(frozen=True)
class Update:
    """Adds `b(a(x))` to a product's outputs from `start` on, in the sequences that chose this named adapter."""

    adapter: int
    a: Linear
    b: Linear
    start: int


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when centred, of each run of as many inputs as it has weights (or of a head, or a row).

    The result is multiplied by `(offset + weight) * gain`, if there is a weight. With `groups`, the inputs of a run
    are normed in that many equal parts.
    """

    weight: Tensor | None
    epsilon: float
    bias: Tensor | None = None
    centred: bool = False
    offset: float = 0.0
    gain: float = 1.0
    groups: int = 1

    def factors(self) -> "array[float] | None":
        stored = self.weight.floats() if self.weight else None
        if not stored or (self.offset, self.gain) == (0, 1):
            return stored
        return array("f", [(self.offset + value) * self.gain for value in stored])


class QueryGrowth(NamedTuple):
    """Multiplies queries by `1 + rate * ln(1 + position // period)`, in a layer with no query norm or gates."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False)
class Latent:
    """Multi-head latent attention, in its absorbed form: one cached key serves every head, as its value too.

    `qkv` gives the queries, or what `query_norm` and `queries` make them from, and then the key. Each ends with the
    part that is rotated. A head's matrix in `keys` takes the rest of its query to the width of the rest of the key,
    which is the latent: `key_norm` is of that alone. Its matrix in `values` takes the mixed latents to its output.
    """

    keys: tuple[Matrix, ...]
    values: tuple[Matrix, ...]
    paired: bool  # RoPE rotates neighbours together
    keys_transposed: bool = False  # they are quantised the other way round, so a back end decodes them
    query_norm: Norm | None = None
    queries: Linear | None = None

    @property
    def rank(self) -> int:
        return self.values[0].shape[1]


@dataclass(frozen=True)
class Indexer:
    """Qwen4's sparse attention. The last outputs of `qkv` are its queries and then its one key, normed and rotated too.

    A run of `ratio` tokens has the mean of their keys, taken before the norm, at the first one's position. A token
    scores each whole run by the sum of `relu(query @ key)`, and attends to the best `budget` tokens' worth, and to the
    unfinished run.
    """

    heads: int
    dim: int
    budget: int
    ratio: int
    query_norm: Norm
    key_norm: Norm

    @property
    def width(self) -> int:
        return (self.heads + 1) * self.dim


@dataclass(frozen=True, eq=False)
class Attention:
    """Self-attention, which is causal unless it has a `lookahead`.

    The outputs of `qkv`, joined, are all queries, all keys, then all values, unless `interleaved` head by head.
    Each head is normed, and then its first `rotary.dim` elements are rotated.
    """

    qkv: tuple[Linear, ...]
    output: Linear
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    interleaved: bool = False
    rotary: Rope | None = None
    alibi: bool = False
    window: int = 0  # keys that a query sees, its own included. 0 is all
    soft_cap: float = 0.0  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # for each head, a score that has no value
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    gated: bool = False  # each query is followed by as many gates, whose sigmoids multiply its head's output
    values_are_keys: bool = False  # as they are before their norm, so `qkv` gives no values
    source: "Attention | None" = None  # an earlier layer, whose cache it reads. Then `qkv` gives only queries
    ahead: bool = False  # with a `source`: its queries stand at the next position, which has no key yet
    head_gate: Linear | None = None  # an output for each head, whose sigmoid multiplies the head's
    joint_norms: tuple[Norm, Norm] | None = None  # of all a token's queries as one, and of all its keys
    growth: QueryGrowth | None = None
    latent: Latent | None = None
    indexer: Indexer | None = None
    # An encoder's tokens see the rest of their "text", with any window on both sides. Gemma's see
    # the rest of a "picture".
    lookahead: Literal["text", "picture"] | None = None
    distance_bias: DistanceBias | None = None

    @property
    def cache(self) -> CacheKind:
        return "none" if self.source or self.lookahead == "text" else "windowed" if self.window else "paged"

    @property
    def linears(self) -> list[Linear]:
        queries = self.latent.queries if self.latent else None
        return [*self.qkv, *filter(None, [queries]), self.output]


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence(ABC):
    """An operation that keeps a state for each sequence: its convolution's last inputs, and a matrix for each head.

    models/recurrent.py has the kinds. A native operation gets a kind's numbers and tensors under their fields' names.
    """

    kind: ClassVar[str]
    cache: ClassVar[CacheKind] = "recurrent"

    inputs: tuple[Linear, ...]
    convolution: Tensor  # [channels, taps] once flattened, the oldest tap first
    dilation: int = 1  # tokens from one tap to the next
    norm: Norm | None = None

    @property
    @abstractmethod
    def output_width(self) -> int: ...

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @property
    @abstractmethod
    def memory_shape(self) -> tuple[int, int, int]:
        """The state's heads, and the rows and columns of each."""

    @property
    def taps(self) -> int:
        return self.convolution.size // self.channels

    @property
    def history(self) -> int:
        """The earlier tokens whose inputs the state holds."""
        return (self.taps - 1) * self.dilation

    @property
    def numbers(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if isinstance(value, int | float)}

    @property
    def vectors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(Recurrence):
    """A recurrence that is a layer's mixer."""

    output: Linear
    order: "array[int] | None" = None  # in which to take the outputs of `inputs`, if they are stored in another

    @property
    def output_width(self) -> int:
        return self.output.weight.shape[1]

    @property
    def linears(self) -> list[Linear]:
        return [*self.inputs, self.output]


Mixer: TypeAlias = Attention | Recurrent


@dataclass(frozen=True)
class Mlp:
    """An MLP, perhaps gated. As in gpt-oss, a `limit` caps the gates and clamps the ups, which then have 1 added."""

    up: Linear
    down: Linear
    activation: str
    gate: Linear | None = None
    limit: float = 0.0

    @property
    def parts(self) -> list[Linear]:
        return [part for part in (self.gate, self.up, self.down) if part]


@dataclass(frozen=True)
class SigmoidRouting:
    """Weighs experts by the sigmoids of their scores, and ranks them by those plus `bias`.

    They lie in equal `groups`, which rank by the sum of their two best. A token chooses within the `chosen_groups`.
    """

    bias: Tensor | None
    groups: int
    chosen_groups: int
    scale: float  # of every weight
    epsilon: float  # added to the sum that normalises them


@dataclass(frozen=True, eq=False)
class Experts:
    """Routed experts. A token takes the `chosen` best, weighed by a softmax or `sigmoid`, and perhaps `normalised`."""

    router: Linear
    mlps: tuple[Mlp, ...]
    chosen: int
    normalised: bool = True
    scales: Tensor | None = None  # multiply the weights
    sigmoid: SigmoidRouting | None = None


@dataclass(frozen=True)
class MoeBlock:
    """An MoE block: routed experts, and perhaps a shared one. Qwen's has the sigmoid gate, and Gemma's the norms."""

    experts: Experts
    shared: Mlp | None = None
    shared_gate: Linear | None = None
    router_norm: Norm | None = None  # these two take the residual stream, and not the layer's norm of it
    experts_norm: Norm | None = None
    after_experts: Norm | None = None
    after_shared: Norm | None = None
    to_latent: Linear | None = None  # with these two, the routed experts work at a narrower width
    from_latent: Linear | None = None


@dataclass(frozen=True)
class LayerInput:
    """Gemma 4's per-layer input: adds `norm(output(activation(gate(x)) * e))`, for its part e of LayerEmbedding."""

    index: int
    gate: Linear
    activation: str
    output: Linear
    norm: Norm


@dataclass(frozen=True)
class HyperConnection:
    """Joins a sublayer to several residual streams, which lie side by side. Let h be their norm.

    Its input is the mean over the streams of `h * sigmoid(up(silu(down(h) / streams)))`. Each stream gains its output,
    times that stream's entry of `2 * sigmoid(inject(h) / streams)`.
    """

    streams: int
    down: Linear
    up: Linear
    inject: Linear | None


@dataclass(frozen=True)
class NgramInput:
    """Adds n-grams' embeddings to the residual streams, by how their normed keys match the normed streams."""

    gate: Recurrence
    key_norm: Norm
    query_norm: Norm


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer: a mixer, then an MLP. Either may be absent, and so may the norm before each.

    `after_mixer` and `after_mlp` norm what each adds to the residual, or with `post_norm` the sum of the two.
    """

    mixer_norm: Norm | None = None
    mixer: Mixer | None = None
    mlp_norm: Norm | None = None
    mlp: Mlp | MoeBlock | None = None
    residual_after_norm: bool = False
    parallel: bool = False  # the MLP reads the layer's input
    after_mixer: Norm | None = None
    after_mlp: Norm | None = None
    post_norm: bool = False
    own_input: LayerInput | None = None
    scale: float = 1.0  # of its output
    mixer_connection: HyperConnection | None = None
    mlp_connection: HyperConnection | None = None
    ngram_input: NgramInput | None = None  # it comes first

    @property
    def mlps(self) -> list[Mlp]:
        """The one MLP, or every expert."""
        mlp = self.mlp
        return list(filter(None, [*mlp.experts.mlps, mlp.shared] if isinstance(mlp, MoeBlock) else [mlp]))

    @property
    def linears(self) -> list[Linear]:
        """The projections of the mixer and of every MLP, without routers."""
        return [*(self.mixer.linears if self.mixer else ()), *(part for mlp in self.mlps for part in mlp.parts)]


@dataclass(frozen=True)
class LayerEmbedding:
    """Gemma 4's input for every layer, side by side: a table's row and a projection of the embedding, averaged."""

    table: Matrix
    projection: Linear
    norm: Norm
    width: int  # for each layer


@dataclass(frozen=True)
class HeadOutliers:
    """Columns that the head's matrix leaves out. For a tied embedding, `placement` puts their values back in a row."""

    columns: Linear
    placement: Linear | None


@dataclass(frozen=True)
class Dense:
    linear: Linear
    activation: str = "none"


@dataclass(frozen=True)
class Pooler:
    """Makes one row of a text's final hidden states: the `modes` side by side, and then the `steps` in turn.

    A mode is cls, lasttoken, max, mean, mean_sqrt_len_tokens or weightedmean, as in sentence-transformers.
    """

    modes: tuple[str, ...]
    steps: tuple[Dense | Norm, ...] = ()

    def width(self, hidden: int) -> int:
        widths = [step.linear.weight.shape[0] for step in self.steps if isinstance(step, Dense)]
        return widths[-1] if widths else hidden * len(self.modes)


@dataclass(frozen=True)
class Architecture:
    """A whole model. It ends in a `head`, which if tied has the very same matrix as `embedding`, or in a `pooler`."""

    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Linear | None
    context_length: int
    positions: Matrix | None = None
    embedding_norm: Norm | None = None
    embedding_scale: float = 1.0
    layer_embedding: LayerEmbedding | None = None
    soft_cap: float = 0.0  # of the logits
    head_outliers: HeadOutliers | None = None
    merge: HyperConnection | None = None  # gives the head its input, from streams that each start as the embedding
    ngrams: NgramTable | None = None
    segments: Matrix | None = None  # a row to add to the tokens of a pair's first text, and perhaps one for the second
    pooler: Pooler | None = None
    hidden_scales: tuple[float, float] = (1.0, 1.0)  # from the residual stream and the final norm to Transformers' own

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def is_encoder(self) -> bool:
        return any(each.lookahead == "text" for each in self.attentions)

    @property
    def needs_whole_texts(self) -> bool:
        """Whether all of a text must be in one step."""
        return self.is_encoder or (self.pooler is not None and self.pooler.modes != ("lasttoken",))

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @property
    def residual_width(self) -> int:
        return self.width * (self.merge.streams if self.merge else 1)

    @property
    def parts(self) -> range:
        """The indices of what can run on its own: 0 is the embedding, then come the layers, and last the head."""
        return range(len(self.layers) + 2)

    @property
    def tables(self) -> list[Matrix]:
        """The matrices whose rows are looked up."""
        per_layer = self.layer_embedding and self.layer_embedding.table
        return [table for table in (self.embedding, self.positions, self.segments, per_layer) if table]

    @cached_property
    def typical_matrix(self) -> Matrix:
        """The widest matrix with the bits that most weights have. A narrow one may not show its group size."""
        parts = [part for layer in self.layers for part in layer.linears]
        totals = Counter[int]()
        for part in parts:
            totals[part.weight.bits] += part.weight.size
        bits = totals.most_common(1)[0][0]
        return max((part.weight for part in parts if part.weight.bits == bits), key=lambda weight: weight.shape[1])

    @property
    def longest_context(self) -> int:
        """The longest context that the model is made for. With YaRN, a config often states the original one."""
        return max([self.context_length, *(each.rotary.reach for each in self.attentions if each.rotary)])

    def for_context(self, asked: int | None) -> "Architecture":
        """Switches a LongRoPE model to its long factors, if more than its original context is asked for."""
        changed: dict[object, Attention] = {}
        window = self.context_length
        for mixer in (layer.mixer for layer in self.layers):
            if isinstance(mixer, Attention) and mixer.rotary and (long_rope := mixer.rotary.long_rope):
                if asked is None or asked <= long_rope.original:
                    return self
                rotary, window = replace(mixer.rotary, divisors=long_rope.divisors, long_rope=None), long_rope.longest
                changed[mixer] = replace(mixer, rotary=rotary, source=changed.get(mixer.source))
        if not changed:
            return self
        layers = tuple(replace(layer, mixer=changed.get(layer.mixer, layer.mixer)) for layer in self.layers)
        return replace(self, layers=layers, context_length=window)
