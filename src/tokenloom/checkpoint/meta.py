"""Meta's own layout for Llama 1 to 3: params.json, with shards or one merged file."""

import re
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import read_tensors
from tokenloom.checkpoint.matrix import Encoding, Matrix, View
from tokenloom.checkpoint.row_orders import from_rotary_pairs
from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError

# Meta's name: Transformers' name, and the axis on which shards join
_NAMES = {
    "tok_embeddings": ("model.embed_tokens", 1),
    "norm": ("model.norm", None),
    "output": ("lm_head", 0),
    "attention_norm": ("input_layernorm", None),
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "ffn_norm": ("post_attention_layernorm", None),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
}


def _unscaled_window(params: Config, base: float, epsilon: float) -> int:
    """Infers the context length, which is not stored, from the settings that tell Llama's generations apart."""
    is_first = epsilon < 5e-6 or (params.get("dim") == 8192 and not params.get("n_kv_heads"))
    return {5e5: 8192, 1e6: 16384}.get(base, 2048 if is_first else 4096)  # Llama 3, Code Llama, LLaMA 1 and 2


def _translate(params: Config, vocab_size: int) -> Config:
    width, heads = params.count("dim"), params.count("n_heads")
    multiple = params.count("multiple_of", default=256)
    inner = int(8 * width // 3 * params.number("ffn_dim_multiplier", default=1))
    base, epsilon = params.number("rope_theta", default=10000, low=1), params.number("norm_eps", default=1e-5)
    for name in ("quantization_args", "lora_args", "moe_args", "moe", "sliding_window"):
        if params.get(name):
            params.refuse(name, "absent")
    rope: dict[str, Any] = {"rope_theta": base}
    if params.flag("use_scaled_rope", default=False):
        # The factor is not stored. Llama 3.2's 1B and 3B use 32, and the others 8.
        factor = params.number("rope_scaling_factor", default=32 if width in (2048, 3072) else 8)
        rope |= {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
    window = 131072 if "factor" in rope else _unscaled_window(params, base, epsilon)
    stated_vocabulary = params.get("vocab_size") not in (None, -1)
    return Config(
        params.path,
        {
            "model_type": "llama",
            "hidden_size": width,
            "intermediate_size": -(-inner // multiple) * multiple,
            "num_hidden_layers": params.count("n_layers"),
            "num_attention_heads": heads,
            "num_key_value_heads": params.count("n_kv_heads", default=heads),
            "vocab_size": params.count("vocab_size") if stated_vocabulary else vocab_size,
            "max_position_embeddings": params.count("max_seq_len", default=window),
            "rms_norm_eps": epsilon,
            "rope_parameters": rope,
        },
    )


def _joined(slices: list[Tensor], axis: int, rotary_heads: int) -> Matrix:
    """Joins a matrix's shards. If its rows do not divide among its heads, its shape is refused when it is taken."""
    for piece in slices:
        if piece.shape[1 - axis] != slices[0].shape[1 - axis]:
            _mixed_up(piece.file.path, piece.name)
    starts = [0, *accumulate(piece.shape[axis] for piece in slices)]
    height, width = (starts[-1], slices[0].shape[1]) if axis == 0 else (slices[0].shape[0], starts[-1])
    order = from_rotary_pairs(height, rotary_heads) if rotary_heads and height % (2 * rotary_heads) == 0 else None

    def read(first: int, count: int) -> dict[str, View]:
        rows = np.arange(first, first + count) if order is None else np.array(order[first : first + count])
        if axis == 1:
            return {"floats": View.of(np.hstack([piece.raw()[rows] for piece in slices]))}
        values = np.empty((count, width), slices[0].raw().dtype)
        for piece, (start, end) in zip(slices, pairwise(starts), strict=True):
            here = (start <= rows) & (rows < end)
            values[here] = piece.raw()[rows[here] - start]
        return {"floats": View.of(values)}

    return Matrix((height, width), Encoding(slices[0].dtype), read, tuple(piece.file for piece in slices))


def _mixed_up(path: Path, name: str) -> NoReturn:
    raise CheckpointError(f"{path} lacks {name!r}, or has it in another shape or type. The shards may be mixed up")


def _slices(name: str, shards: dict[Path, dict[str, Tensor]]) -> list[Tensor]:
    slices: list[Tensor] = []
    for path, shard in shards.items():
        piece = shard.get(name) or _mixed_up(path, name)
        if slices and (len(piece.shape), piece.dtype) != (len(slices[0].shape), slices[0].dtype):
            _mixed_up(path, name)
        slices.append(piece)
    return slices


def read_meta(params: Config, paths: list[Path]) -> Checkpoint:
    shards = {path: read_tensors(path) for path in paths}
    heads = params.count("n_heads")
    rotary_heads = {"attention.wq": heads, "attention.wk": params.count("n_kv_heads", default=heads)}
    tensors: dict[str, Tensor | Matrix] = {}
    for name in sorted({name for shard in shards.values() for name in shard if not name.endswith("rope.freqs")}):
        slices = _slices(name, shards)
        first, match = slices[0], re.fullmatch(r"(layers\.\d+\.)?(.*)\.weight", name)
        if not match or match[2] not in _NAMES:
            tensors[name] = first
            continue
        renamed, axis = _NAMES[match[2]]
        renamed = f"model.{match[1]}{renamed}.weight" if match[1] else f"{renamed}.weight"
        if axis is None or len(first.shape) != 2 or first.dtype not in FLOAT_TYPES or not all(s.size for s in slices):
            tensors[renamed] = first
            continue
        if match[2] == "tok_embeddings" and first.shape[1] == params.count("dim"):
            axis = 0  # Llama 3 splits it by vocabulary
        tensors[renamed] = _joined(slices, axis, rotary_heads.get(match[2], 0))

    embedding = tensors.get("model.embed_tokens.weight")
    config = _translate(params, embedding.shape[0] if embedding and embedding.shape else 1)
    folder = params.path.parent
    weights = Weights(paths[0] if len(paths) == 1 else folder, tensors)
    return Checkpoint(config, Config(params.path, {}), weights, folder)
