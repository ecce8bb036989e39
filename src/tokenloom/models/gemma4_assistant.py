"""Gemma 4's assistant: a drafting head with a checkpoint of its own, whose layers read its model's KV cache."""

from array import array
from dataclasses import replace

from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, SLIDING, ConfigFields, Metadata
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.errors import CheckpointError
from tokenloom.models.architecture import Architecture, Attention, Linear
from tokenloom.models.draft_head import Clusters, DraftHead
from tokenloom.models.families.gemma4 import Gemma4

_ORDERING = "masked_embedding.token_ordering"


class Gemma4Assistant(Gemma4, model_type="gemma4_assistant", gguf="gemma4-assistant"):
    defaults = {**Gemma4.defaults, "hidden_size_per_layer_input": 0}
    tensor_names = Gemma4.tensor_names | {
        f"nextn.{name}_projection.weight": f"{name}_projection.weight" for name in ("pre", "post")
    }

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        """Such a file does not say how many clusters to search. As in llama.cpp, all tokens are scored."""
        metadata.only_drafts = True
        metadata.taken |= {name for name in metadata.tensors if name.startswith("masked_embd")}
        own = {"backbone_hidden_size": metadata.count("embedding_length_out"), "enable_moe_block": False}
        return super().gguf_config(metadata) | own

    def __init__(self, checkpoint: Checkpoint) -> None:
        own = checkpoint.config
        super().__init__(Config(own.path, {**own.values, **own.section("text_config").values}), checkpoint.weights)
        self.first_shared = 0

    def draft_head(self, model: Architecture) -> DraftHead:
        self._require("hidden size", self.config.count("backbone_hidden_size", default=1536), model.width)
        self._require("vocabulary size", self.config.count("vocab_size"), model.vocab_size)
        for mixer in (layer.mixer for layer in model.layers):
            if isinstance(mixer, Attention) and not mixer.source:
                self.sources[SLIDING if mixer.window else FULL] = mixer
        own = self.model()
        assert own.head
        assert own.final_norm
        head = DraftHead(
            projection=self.linear("pre_projection", self.width, 2 * model.width),
            layers=own.layers,
            final_norm=own.final_norm,
            back_projection=self.linear("post_projection", model.width, self.width),
            head=own.head,
        )
        if self.config.flag("use_ordered_embeddings", default=False) and not own.head.weight.encoding.bits:
            head = self._clustered(head, own.head.weight)
        self.weights.ignore(r"^masked_embedding\.")
        self.weights.finish()
        return head

    def _require(self, what: str, own: object, found: object) -> None:
        if own != found:
            raise CheckpointError(
                f"{self.config.path} is the assistant of a model whose {what} is {own}, and this one's is {found}. "
                "Choose the one that was published with the model"
            )

    def attention(self, name: str, index: int) -> Attention:
        source = self.sources.get(SLIDING if self.window(index) else FULL)
        shape = self.head_shape(index, self.config.flag("attention_k_eq_v", default=False))
        self._require("(number, size) of KV heads", shape, source and (source.key_heads, source.head_dim))
        return replace(super().attention(name, index), ahead=True)

    def _clustered(self, head: DraftHead, matrix: Matrix) -> DraftHead:
        """Puts the output head's rows in the order of their clusters, so that a cluster's are read together."""
        import numpy as np

        config, tokens = self.config, matrix.shape[0]
        count, chosen = (
            config.count("num_centroids", default=2048),
            config.count("centroid_intermediate_top_k", default=32),
        )
        if tokens % count or chosen > count:
            config.refuse("num_centroids", "a divisor of vocab_size, and at least centroid_intermediate_top_k")
        order = self.weights.take(_ORDERING, tokens, types=("int64", "int32")).raw().copy()
        places = order.argsort()
        if not np.array_equal(order[places], np.arange(tokens)):
            self.weights.refuse(_ORDERING, "does not list each token once")

        def read(first: int, count: int) -> dict[str, View]:
            view, size = matrix.read(0, tokens)["floats"], matrix.bits // 8
            strides = view.row_stride * size, view.column_stride * size
            rows = np.ndarray(matrix.shape, f"<u{size}", view.data, strides=strides)
            return {"floats": View.of(rows[order[first : first + count]])}

        centroids = self.linear("masked_embedding.centroids", count, self.width)
        clusters = Clusters(centroids, chosen, array("i", places.astype(np.int32).tobytes()))
        return replace(head, head=Linear(replace(matrix, read=read)), clusters=clusters)
