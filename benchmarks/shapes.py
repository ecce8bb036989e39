"""Published models' shapes, as GGUF's metadata and tensors, to be filled with random weights."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Shapes: TypeAlias = dict[str, tuple[int, ...]]
VOCAB_SIZE = 49152  # SmolLM2's, whose tokenizer they all get
# Small tensors stay in float32. Each has a mean and a deviation, under a word of its name.
_SMALL = {"norm": (1, 0), "conv": (0, 0.3), "ssm_a": (-4, 0.5), "ssm_dt": (-4, 1), "ssm_d": (1, 0)}
_SMALL |= {"gate_inp": (0, 0.02), "exp_probs": (0, 0)}


def _small(name: str) -> tuple[float, float] | None:
    return None if "_proj" in name else next((spread for word, spread in _SMALL.items() if word in name), None)


class Shape(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    layers: list[Shapes]
    final_norm: str = "output_norm"

    @property
    def prefill_work(self) -> int:
        """The matrices' multiply-adds for a prompt's token. In the last layer it needs only the mixer's inputs."""
        last = {name: shape for name, shape in self.layers[-1].items() if not re.search("ffn|out|v_b", name)}
        layers = [*self.layers[:-1], last]
        used = {name: shape for layer in layers for name, shape in layer.items() if "_exps" in name}
        used = {name: (self.keys["expert_used_count"], *shape[1:]) for name, shape in used.items()}
        shapes = [used.get(name, shape) for layer in layers for name, shape in layer.items() if not _small(name)]
        return sum(map(math.prod, shapes))

    def tensors(self) -> Iterator[tuple[str, npt.NDArray[np.float32], bool]]:
        """Yields each tensor's name and values, and whether it is a matrix to quantise. The head is tied."""
        rng, width = np.random.default_rng(0), self.keys["embedding_length"]
        shapes: Shapes = {"token_embd.weight": (VOCAB_SIZE, width), f"{self.final_norm}.weight": (width,)}
        shapes |= {f"blk.{i}.{name}": shape for i, layer in enumerate(self.layers) for name, shape in layer.items()}
        for name, shape in shapes.items():
            mean, deviation = _small(name) or (0, 0.02)
            yield (
                name,
                rng.standard_normal(shape, np.float32) * np.float32(deviation) + np.float32(mean),
                not _small(name),
            )


def _weights(**shapes: tuple[int, ...]) -> Shapes:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _hybrid(
    width: int, inner: int, heads: int, key_heads: list[int], attention: Shapes, recurrent: Shapes
) -> tuple[dict[str, Any], list[Shapes]]:
    """Returns the usual keys and the layers. One that has no key heads is recurrent."""
    keys = (width // heads * max(key_heads), width)
    attention = attention | _weights(attn_q=(width, width), attn_k=keys, attn_v=keys, attn_output=(width, width))
    rest = _weights(attn_norm=(width,), ffn_norm=(width,))
    rest |= _weights(ffn_gate=(inner, width), ffn_up=(inner, width), ffn_down=(width, inner))
    metadata = {
        "block_count": len(key_heads),
        "context_length": 32768,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    return metadata, [(attention if count else recurrent) | rest for count in key_heads]


def _lfm2() -> Shape:
    """LFM2-1.2B."""
    convolution = {"conv": (2048, 3), "in_proj": (3 * 2048, 2048), "out_proj": (2048, 2048)}
    recurrent: Shapes = {f"shortconv.{name}.weight": shape for name, shape in convolution.items()}
    key_heads = [8 * (i in (2, 5, 8, 10, 12, 14)) for i in range(16)]
    keys, layers = _hybrid(2048, 8192, 32, key_heads, _weights(attn_q_norm=(64,), attn_k_norm=(64,)), recurrent)
    return Shape("lfm2", keys | {"rope.freq_base": 1e6, "shortconv.l_cache": 3}, layers, "token_embd_norm")


def _granite() -> Shape:
    """Granite 4.0 H 1B."""
    width, inner, heads, channels = 1536, 3072, 48, 3072 + 2 * 128
    recurrent = _weights(ssm_in=(inner + channels + heads, width), ssm_out=(width, inner))
    recurrent |= _weights(ssm_conv1d=(channels, 4), ssm_norm=(1, inner))
    recurrent |= {"ssm_conv1d.bias": (channels,), "ssm_dt.bias": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}
    keys, layers = _hybrid(width, 4096, 12, [4 * (i % 10 == 5) for i in range(40)], {}, recurrent)
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 1, "inner_size": inner, "time_step_rank": heads}
    keys |= {f"ssm.{name}": size for name, size in sizes.items()} | {"rope.scaling.finetuned": False}
    keys |= {"attention.scale": 1 / 128, "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0}
    return Shape("granitehybrid", keys, layers)


def _glm() -> Shape:
    """GLM-4.7-Flash's first four layers, of 47."""
    width, heads, query, latent, plain, rotary, value, experts, inner = 2048, 20, 768, 512, 192, 64, 256, 64, 1536

    def mlp(suffix: str, size: int, *stack: int) -> Shapes:
        shapes = {"gate": (size, width), "up": (size, width), "down": (width, size)}
        return {f"ffn_{name}{suffix}.weight": (*stack, *shape) for name, shape in shapes.items()}

    mixer = _weights(attn_norm=(width,), attn_q_a_norm=(query,), attn_kv_a_norm=(latent,), ffn_norm=(width,))
    mixer |= _weights(attn_q_a=(query, width), attn_q_b=(heads * (plain + rotary), query))
    mixer |= _weights(attn_kv_a_mqa=(latent + rotary, width), attn_output=(width, heads * value))
    mixer |= _weights(attn_k_b=(heads, latent, plain), attn_v_b=(heads, value, latent))
    routed = mlp("_exps", inner, experts) | mlp("_shexp", inner) | _weights(ffn_gate_inp=(experts, width))
    layers = [mixer | mlp("", 10240), *[mixer | routed | {"exp_probs_b.bias": (experts,)}] * 3]
    attention = {"head_count": heads, "head_count_kv": 1, "q_lora_rank": query, "kv_lora_rank": latent}
    attention |= {"key_length": latent + rotary, "value_length": latent}
    attention |= {"key_length_mla": plain + rotary, "value_length_mla": value}
    routing = {"count": experts, "used_count": 4, "shared_count": 1, "feed_forward_length": inner, "gating_func": 2}
    keys: dict[str, Any] = {f"attention.{name}": size for name, size in attention.items()}
    keys |= {f"expert_{name}": size for name, size in routing.items()}
    keys |= {"expert_weights_scale": 1.8, "expert_weights_norm": True, "leading_dense_block_count": 1}
    keys |= {"block_count": len(layers), "context_length": 32768, "embedding_length": width}
    keys |= {"feed_forward_length": 10240, "attention.layer_norm_rms_epsilon": 1e-5, "vocab_size": VOCAB_SIZE}
    return Shape("deepseek2", keys | {"rope.freq_base": 1e6, "rope.dimension_count": rotary}, layers)


SHAPES = {"LFM2": _lfm2(), "Granite-H": _granite(), "GLM": _glm()}
