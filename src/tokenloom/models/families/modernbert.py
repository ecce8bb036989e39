"""ModernBERT."""

import math

from tokenloom.checkpoint.gguf_metadata import FULL, SLIDING, ConfigFields, Metadata
from tokenloom.checkpoint.pooling import is_classifier
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Attention, Dense, Layer, Linear, Mlp, Norm, Pooler
from tokenloom.models.bert_like import gguf_encoder
from tokenloom.models.family import Family
from tokenloom.models.positions import Rope
from tokenloom.models.rope_config import read_rotary


class ModernBert(Family, model_type="modernbert", gguf="modern-bert"):
    covers = "encoders and cross-encoders, with windows on both sides"
    defaults = {"max_position_embeddings": 8192, "local_attention": 128, "global_attn_every_n_layers": 3}
    implemented = {"is_causal": (False,), "causal_mask": (False,)}
    tensor_names = {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
        "cls": "head.dense",
        "cls.norm.weight": "head.norm.weight",
        "cls.output.weight": "classifier.weight",
        "cls.output.bias": "classifier.bias",
    }
    layer_names = {
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",
        "ffn_down": "mlp.Wo",
    }

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config = gguf_encoder(metadata)
        local = {"rope_theta": metadata.number("rope.freq_base_swa", default=10000, low=1)}
        return config | {
            "norm_eps": config["layer_norm_eps"],
            "local_attention": metadata.count("attention.sliding_window"),
            "global_attn_every_n_layers": metadata.count("attention.sliding_window_pattern", default=3),
            "rope_parameters": {FULL: metadata.rope(), SLIDING: local},
            "hidden_activation": metadata.get("hidden_activation"),
            "classifier_activation": metadata.get("classifier.activation"),
            "classifier_pooling": "cls" if metadata.get("classifier.pooling_type") == 2 else "mean",
            "classifier_bias": "cls.bias" in metadata.tensors,
        }

    def model(self) -> Architecture:
        config, weights = self.config, self.weights
        self.width, root = config.count("hidden_size"), weights.prefix("model.")
        model = Architecture(
            embedding=weights.table(f"{root}embeddings.tok_embeddings", config.count("vocab_size"), self.width),
            embedding_norm=self.norm(f"{root}embeddings.norm"),
            layers=tuple(self.layer(f"{root}layers.{i}", i) for i in range(config.count("num_hidden_layers"))),
            final_norm=self.norm(f"{root}final_norm"),
            head=None,
            context_length=config.count("max_position_embeddings"),
            pooler=self.classifier() if is_classifier(config) else None,
        )
        weights.ignore(r"^(head|decoder|classifier)\.")
        return model

    def norm(self, name: str) -> Norm:
        bias = self.weights.bias(name, self.width, self.config.flag("norm_bias", default=False))
        epsilon = self.config.number("norm_eps", default=1e-5)
        return Norm(self.weights.take(f"{name}.weight", self.width), epsilon, bias, centred=True)

    def linear(self, name: str, outputs: int, inputs: int, kind: str) -> Linear:
        bias = self.config.flag(f"{kind}_bias", default=False)
        return parts.linear(self.weights, name, outputs, inputs, bias, unrounded=kind == "classifier")

    def layer(self, name: str, index: int) -> Layer:
        first = self.norm(f"{name}.attn_norm") if index else None
        return Layer(
            first, self.attention(f"{name}.attn", index), self.norm(f"{name}.mlp_norm"), self.mlp(f"{name}.mlp")
        )

    def slides(self, index: int) -> bool:
        if (kinds := self.config.get("layer_types")) is None:
            return index % self.config.count("global_attn_every_n_layers") > 0
        if not isinstance(kinds, list) or kinds[index : index + 1] not in ([FULL], [SLIDING]):
            self.config.refuse("layer_types", f"{FULL} or {SLIDING} for each layer")
        return bool(kinds[index] == SLIDING)

    def rotary(self, slides: bool, head_dim: int) -> Rope:
        """An older config whose `local_rope_theta` is null has one base for all its layers."""
        config = self.config.with_defaults({"local_rope_theta": 10000})
        base = config.number(*["local_rope_theta"] * slides, "global_rope_theta", default=160000, low=1)
        own = config.section("rope_parameters").section(SLIDING if slides else FULL).with_defaults({"rope_theta": base})
        rope = config.section("rope_scaling").with_defaults(own.values)
        return read_rotary(config, head_dim, config.count("max_position_embeddings"), rope)

    def attention(self, name: str, index: int) -> Attention:
        heads, slides = self.config.count("num_attention_heads"), self.slides(index)
        head_dim = parts.divide(self.config, self.width, heads, "the heads must share the width evenly")
        return Attention(
            (self.linear(f"{name}.Wqkv", 3 * self.width, self.width, "attention"),),
            self.linear(f"{name}.Wo", self.width, self.width, "attention"),
            heads,
            heads,
            head_dim,
            1 / math.sqrt(head_dim),
            rotary=self.rotary(slides, head_dim),
            window=self.config.count("local_attention") // 2 + 1 if slides else 0,
            lookahead="text",
        )

    def mlp(self, name: str) -> Mlp:
        inner = self.config.count("intermediate_size")
        bias = self.weights.bias(f"{name}.Wi", 2 * inner, self.config.flag("mlp_bias", default=False))
        gate, up = (
            Linear(half, bias.rows(range(at, at + inner)) if bias else None)
            for half, at in zip(self.weights.halves(f"{name}.Wi", inner, self.width), (0, inner), strict=True)
        )
        activation = parts.activation(self.config, "hidden_activation", "gelu")
        return Mlp(up, self.linear(f"{name}.Wo", self.width, inner, "mlp"), activation, gate)

    def classifier(self) -> Pooler:
        activation = parts.activation(self.config, "classifier_activation", "gelu")
        inner = Dense(self.linear("head.dense", self.width, self.width, "classifier"), activation)
        last = Dense(parts.linear(self.weights, "classifier", 1, self.width, bias=True, unrounded=True))
        mode = self.config.choice("classifier_pooling", among=("cls", "mean"), default="cls")
        return Pooler((mode,), (inner, self.norm("head.norm"), last))
