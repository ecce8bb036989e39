"""Qwen4 with experts, as in Qwen3.8-Flash-Next. One layer may also take embeddings of hashed n-grams."""

from collections.abc import Mapping
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.packings.eight_bit import E4M3, scaled_matrix
from tokenloom.checkpoint.tensor import FLOAT_TYPES
from tokenloom.checkpoint.weights import MISMATCH
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Layer, Linear, NgramInput
from tokenloom.models.families.qwen3_5 import Qwen35Moe
from tokenloom.models.families.qwen4 import Qwen4
from tokenloom.models.ngrams import NgramTable
from tokenloom.models.recurrent import NgramGate
from tokenloom.models.support import not_native

_CONNECTION = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_SUBLAYERS = {"attn": "attn_hyper_connection", "ffn": "mlp_hyper_connection"}
# The hash's constants: tensors in a folder, and keys in GGUF.
_HASH = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}
_GGUF_TABLE = "ngram_embedding"
_LONGEST_NGRAM = 8


def _gguf_ngrams(metadata: Metadata) -> ConfigFields:
    if not (layers := metadata.get("ple.layers")):
        return {}
    if not isinstance(layers, list) or len(layers) != 1 or layers[0] not in range(metadata.layers()):
        metadata.refuse("ple.layers", "one of the layers")
    size, heads = metadata.count("ple.ngram_size", low=2), metadata.count("ple.heads_per_ngram")
    hashing = {name: metadata.get(key) for name, key in _HASH.items()}
    for name, key in _HASH.items():
        if not isinstance(hashing[name], list) or not all(type(each) is int for each in hashing[name]):
            metadata.refuse(key, "a list of integers")
    metadata.get("ple.image_token_id")  # it stands only for pictures
    return {
        "ple_layer_ids": [int(layers[0]) + 1],
        "ngram_size": size,
        "heads_per_ngram": heads,
        "ple_conv_kernel_size": metadata.count("ple.conv_kernel"),
        "ple_embed_dim": (size - 1) * heads * metadata.count("embedding_length_per_layer_input"),
        "gguf_hashing": hashing | {"eos_token_id": metadata.count("ple.eos_token_id", low=0)},
    }


class Qwen4Exp(Qwen4, Qwen35Moe, model_type="qwen4_exp_text", gguf="qwen4exp", multimodal="qwen4_exp"):
    covers = "the same, with experts and embeddings of hashed n-grams"
    defaults = {
        **{name: value for name, value in Qwen4.defaults.items() if not name.startswith("indexer")},
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
    }
    implemented = {name: values for name, values in Qwen4.implemented.items() if name != "ple_layer_ids"}
    tensor_names = {
        **Qwen4.tensor_names,
        **{f"output_hc_{part}": f"hyper_connection_mixer.{name}" for part, name in _CONNECTION.items()},
        "per_layer_token_embd": _GGUF_TABLE,
    }
    layer_names = {
        **Qwen4.layer_names,
        **{
            f"hc_{sublayer}_{part}": f"{owner}.{name}"
            for sublayer, owner in _SUBLAYERS.items()
            for part, name in (_CONNECTION | {"inject": "block_inject_weight"}).items()
        },
        **{f"indexer.{each}_proj.weight": f"self_attn.indexer.index_{each}_proj.weight" for each in "qk"},
        **{f"indexer.{each}_norm.weight": f"self_attn.indexer.{each}_layernorm.weight" for each in "qk"},
        **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
        **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    }
    gguf_shapes = {**Qwen4.gguf_shapes, "ple_conv1d": Qwen4.gguf_shapes["ssm_conv1d"]}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config, stored = super().gguf_config(metadata), metadata.per_layer("attention.compress_ratios")
        ratios = {ratio for ratio, kind in zip(stored, config["layer_types"], strict=True) if "linear" not in kind}
        if len(ratios) != 1 or 0 in ratios:
            metadata.refuse("attention.compress_ratios", "the same, and not 0, in every layer of attention")
        return {
            **config,
            **_gguf_ngrams(metadata),
            "output_gate_type": "sigmoid",  # the file does not say, and llama.cpp knows no other
            "hc_count": metadata.count("hyper_connection.count"),
            "hc_lowrank": metadata.count("hyper_connection.low_rank"),
            "indexer_n_heads": metadata.count("attention.indexer.head_count"),
            "indexer_head_dim": metadata.count("attention.indexer.key_length"),
            "indexer_budget": metadata.count("attention.indexer.top_k"),
            "indexer_compress_ratio": ratios.pop(),
        }

    @classmethod
    def gguf_split(cls, config: Config, layer: int, name: str, rows: int) -> Mapping[str, int]:
        if name.endswith("_down_inject"):
            stem, streams = name.removesuffix("down_inject"), config.count("hc_count")
            return {f"{stem}down": rows - streams, f"{stem}inject": streams}
        return super().gguf_split(config, layer, name, rows)

    @property
    def ngram_layer(self) -> int | None:
        ids = self.config.get("ple_layer_ids") or []
        if not isinstance(ids, list) or not all(type(each) is int and 1 <= each <= self.depth for each in ids):
            self.config.refuse("ple_layer_ids", f"a list of layers from 1 to {self.depth}")
        if len({*ids}) > 1:
            not_native(self.config, "ple_layer_ids")
        return ids[0] - 1 if ids else None

    @property
    def ngram_width(self) -> int:
        return self.config.count("ple_embed_dim", default=self.width)

    def model(self) -> Architecture:
        if (index := self.ngram_layer) is None:
            return super().model()
        table = self.ngram_table(f"{self.root}layers.{index}.ple.ple_embedding")
        return replace(super().model(), ngrams=table)

    def layer(self, name: str, index: int) -> Layer:
        layer = super().layer(name, index)
        return replace(layer, ngram_input=self.ngram_input(f"{name}.ple")) if index == self.ngram_layer else layer

    def index_projections(self, name: str, queries: int, key: int) -> tuple[Linear, ...]:
        if not self.weights.has_layer(f"{name}.index_q_proj"):
            return super().index_projections(name, queries, key)
        heights = {"q": queries, "k": key}
        return tuple(self.linear(f"{name}.index_{n}_proj", heights[n], self.width, unrounded=True) for n in heights)

    def ngram_input(self, name: str) -> NgramInput:
        channels, taps = self.streams * self.width, self.config.count("ple_conv_kernel_size", low=2)
        heights = {"key": channels, "value": self.width}
        gate = NgramGate(
            inputs=tuple(self.linear(f"{name}.{each}_proj", heights[each], self.ngram_width) for each in heights),
            convolution=self.weights.take(f"{name}.conv1d.weight", channels, 1, taps),
            dilation=self.config.count("ngram_size"),
            norm=self.norm(f"{name}.norm_conv", channels),
            streams=self.streams,
            width=self.width,
        )
        return NgramInput(gate, self.norm(f"{name}.norm_key"), self.norm(f"{name}.norm_query"))

    def ngram_table(self, name: str) -> NgramTable:
        config, size = self.config, self.config.count("ngram_size", low=2)
        if size > _LONGEST_NGRAM:
            config.refuse("ngram_size", f"at most {_LONGEST_NGRAM}")
        heads = (size - 1) * config.count("heads_per_ngram")
        width = parts.divide(config, self.ngram_width, heads, "the n-grams' heads must share ple_embed_dim evenly")
        lengths = dict(zip(_HASH, (size, heads, heads), strict=True))
        if config.get("gguf_hashing"):
            config = config.section("gguf_hashing")
            stored = [config.get(each) or [] for each in lengths]
            shards = [self.weights.table(_GGUF_TABLE, None, width)]
        else:
            tensors = (self.weights.take(f"{name}.{each}", lengths[each], types=["int64"]) for each in lengths)
            stored = [tensor.raw().view("<i8").tolist() for tensor in tensors]
            shards = self.ngram_shards(f"{name}.ngram_embedding", width)
        multipliers, sizes, offsets = map(tuple, stored)
        rows = sum(shard.shape[0] for shard in shards)
        if [*map(len, stored)] != [*lengths.values()] or not all(
            0 <= offset < offset + count <= rows for offset, count in zip(offsets, sizes, strict=True)
        ):
            self.weights.refuse(name, f"has a hash that does not fit its {heads} heads and {rows} rows. {MISMATCH}")
        ends = config.token_ids("eos_token_id") or config.refuse("eos_token_id", "the id at which n-grams start anew")
        return NgramTable(tuple(shards), multipliers, sizes, offsets, ends[0])

    def ngram_shards(self, name: str, width: int) -> list[Matrix]:
        """In FP8 they share one scale."""
        weights, names = self.weights, [f"{name}.weight"]
        if names[0] not in weights:
            names = [f"{name}.shard_0.weight"]
            while (following := f"{name}.shard_{len(names)}.weight") in weights:
                names.append(following)
        if f"{name}.weight_scale" in weights:
            scale = weights.take_any_shape(f"{name}.weight_scale")
            return [scaled_matrix(weights, weights.take(each, None, width, types=[E4M3]), scale, []) for each in names]
        kind = weights.peek(names[0]).dtype
        types = [kind] if kind in FLOAT_TYPES else FLOAT_TYPES
        return [Matrix.of_rows(weights.take(each, None, width, types=types)) for each in names]
