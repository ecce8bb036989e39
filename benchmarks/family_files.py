"""Random models of real shape, written straight to GGUF in the types that llama-quantize gives for Q4_0."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
from gguf import GGMLQuantizationType as Type

from benchmarks.models import whole_or_absent

Shapes = dict[str, tuple[int, ...]]
# Where a block has its scale, and the deviation of the integers that it multiplies.
_SCALES = {Type.Q4_0: (0, 4.2), Type.Q8_0: (0, 74.0), Type.Q6_K: (208, 1370.0)}


@dataclass(frozen=True)
class Shape:
    title: str
    architecture: str
    vocabulary: int
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    head_dim: int
    keys: dict[str, Any] = field(default_factory=dict)


_DELTA_HEADS, _DELTA_DIM, _TAPS, _EXPERTS = 16, 128, 4, 64
_QWEN35 = {
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": _TAPS,
    "ssm.state_size": _DELTA_DIM,
    "ssm.group_count": _DELTA_HEADS,
    "ssm.time_step_rank": _DELTA_HEADS,
    "ssm.inner_size": _DELTA_HEADS * _DELTA_DIM,
}
_MOE = {"expert_count": _EXPERTS, "expert_used_count": 8, "expert_feed_forward_length": 512}
SHAPES = {
    "qwen3": Shape("Qwen3-0.6B", "qwen3", 151936, 28, 1024, 3072, 16, 8, 128),
    "gemma3": Shape("Gemma 3 1B", "gemma3", 262144, 26, 1152, 6912, 4, 1, 256, {"attention.sliding_window": 512}),
    "qwen3.5": Shape("Qwen3.5-0.8B", "qwen35", 248320, 24, 1024, 3584, 8, 2, 256, _QWEN35),
    "qwen3-moe": Shape("Qwen3-MoE 1.4B, 8 of 64 experts", "qwen3moe", 151936, 12, 1024, 512, 16, 4, 128, _MOE),
}


def _mixer(model: Shape, layer: int) -> Shapes:
    width, queries, keys = model.width, model.heads * model.head_dim, model.key_heads * model.head_dim
    is_hybrid, values = model.architecture == "qwen35", _DELTA_HEADS * _DELTA_DIM
    if is_hybrid and (layer + 1) % model.keys["full_attention_interval"]:
        return {
            "attn_qkv_gate.weight": (4 * values, width),
            "ssm_beta_alpha.weight": (2 * _DELTA_HEADS, width),
            "ssm_conv1d.weight": (3 * values, _TAPS),
            "ssm_a": (_DELTA_HEADS,),
            "ssm_dt.bias": (_DELTA_HEADS,),
            "ssm_norm.weight": (_DELTA_DIM,),
            "ssm_out.weight": (width, values),
        }
    return {
        "attn_q.weight": (queries * (1 + is_hybrid), width),
        "attn_output.weight": (width, queries),
        **{f"attn_{part}.weight": (keys, width) for part in "kv"},
        **{f"attn_{part}_norm.weight": (model.head_dim,) for part in "qk"},
    }


def _mlp(model: Shape) -> Shapes:
    width, inner = model.width, model.inner
    parts = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    if model.architecture != "qwen3moe":
        return {f"ffn_{part}.weight": shape for part, shape in parts.items()}
    experts: Shapes = {f"ffn_{part}_exps.weight": (_EXPERTS, *shape) for part, shape in parts.items()}
    return experts | {"ffn_gate_inp.weight": (_EXPERTS, width)}


def _tensors(model: Shape) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    """Yields each tensor's name, shape and type. There is no head, as it is tied to the embedding."""
    yield "token_embd.weight", (model.vocabulary, model.width), Type.Q8_0 if model.width % 256 else Type.Q6_K
    yield "output_norm.weight", (model.width,), Type.F32
    later_norms = {"gemma3": ["post_attention", "ffn", "post_ffw"], "qwen35": ["post_attention"]}
    norms = {f"{name}_norm.weight": (model.width,) for name in ["attn", *later_norms.get(model.architecture, ["ffn"])]}
    for layer in range(model.layers):
        for name, shape in {**norms, **_mixer(model, layer), **_mlp(model)}.items():
            is_float = len(shape) == 1 or name.startswith(("ssm_conv1d", "ffn_gate_inp"))
            yield f"blk.{layer}.{name}", shape, Type.F32 if is_float else Type.Q4_0


def _random(name: str, shape: tuple[int, ...], kind: Type, rng: np.random.Generator) -> npt.NDArray[Any]:
    """Products keep their inputs' size, and have no mean: with one, all tokens would choose the same experts."""
    if len(shape) == 1:
        return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32)
    deviation = 1 / math.sqrt(shape[-1])
    if kind == Type.F32:
        return rng.normal(0, deviation, shape).astype(np.float32)
    (block, size), (at, spread) = gguf.GGML_QUANT_SIZES[kind], _SCALES[kind]
    count = math.prod(shape) // block
    data = rng.bit_generator.random_raw(count * size // 8 + 1).view(np.uint8)[: count * size].reshape(count, size)
    halves = data.view(np.uint16)[:, at // 2]
    halves[:] = halves & 0x8000 | np.float16(deviation / spread).view(np.uint16)
    return data


def _add_metadata(writer: gguf.GGUFWriter, model: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_context_length(32768)
    writer.add_block_count(model.layers)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.inner)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.key_heads)
    writer.add_key_length(model.head_dim)
    writer.add_value_length(model.head_dim)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    for key, value in model.keys.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{model.architecture}.{key}", value)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"t{id}" for id in range(len(tokens), model.vocabulary)])


def file_of(name: str, store: Path) -> Path:
    path, model, rng = store / f"random-{name}-Q4_0.gguf", SHAPES[name], np.random.default_rng(0)
    if path.exists():
        return path
    with whole_or_absent(path) as partial:
        writer = gguf.GGUFWriter(partial, model.architecture)
        _add_metadata(writer, model)
        for tensor, shape, kind in _tensors(model):
            block, size = gguf.GGML_QUANT_SIZES[kind]
            writer.add_tensor_info(tensor, shape, np.dtype(np.float32), math.prod(shape) // block * size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, shape, kind in _tensors(model):
            writer.write_tensor_data(_random(tensor, shape, kind, rng))
        writer.close()
    return path
