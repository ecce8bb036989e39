"""Quantises toys with each format's own library: `python -m support.upstream_writers FOLDER [CASE ...]`.

Each case leaves a model, and beside it the logits for IDS of the weights that the library decodes from it.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from support import formats, toys
from support.format_cases import logits_of, source

LIBRARIES = (  # all that they need besides is in the tests' own environment
    *("bitsandbytes==0.51.0", "compressed-tensors==0.21.0", "loguru==0.8.0"),
    *("mlx==0.32.5", "mlx-cpu==0.32.5", "mlx-lm==0.32.2"),
)
IDS = toys.random_ids(toys.WINDOW - 2)  # mlx-lm leaves out some families' windows


def _as_published(path, older):
    """mlx-lm reads the fields that published configs have, some of which Transformers has since renamed."""
    config = json.loads(path.read_text())
    rope = config.get("rope_parameters") or {}
    renamed = {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope if "factor" in rope else None}
    renamed |= {"rotary_emb_base": rope.get("rope_theta"), "rotary_pct": rope.get("partial_rotary_factor")}
    renamed |= {"n_ctx": config.get("n_positions"), "num_experts": config.get("num_local_experts")}
    config |= {name: value for name, value in renamed.items() if value} | older
    config = {name: value for name, value in config.items() if value is not None or name not in older}
    if config["model_type"].startswith(("qwen3_5", "qwen3_vl")):
        whole = config["model_type"].removesuffix("_text")
        config = {"model_type": whole, "text_config": config}
    path.write_text(json.dumps(config))


def mlx(toy, target, changes=None, older=None, **options):
    """mlx-lm's own model gives the logits, so they also show what it did to the tensors.

    The toy is made with `changes` to its config, and then the fields in `older` are written over that.
    """
    import mlx.core as mx
    from mlx_lm import utils

    mx.disable_compile()
    with tempfile.TemporaryDirectory() as temporary:
        original = Path(temporary)
        toys.write_toy(toy, original, **changes) if changes else shutil.copytree(
            source(toy), original, dirs_exist_ok=True
        )
        if toy == "gpt2":
            toys.oracle(original).base_model.save_pretrained(original)
        if toy == "qwen3.5-moe":
            toys.oracle(original).save_pretrained(original, save_original_format=False)
        if toy == "gpt-oss":
            formats.write_mxfp4(source(toy), original)
        _as_published(original / "config.json", older or {})
        formats.copy_small_files(original, target)
        model, config = utils.quantize_model(*utils.load_model(original), **{"group_size": 32, "bits": 4} | options)
        utils.save_model(target, model)
        utils.save_config(config, target / "config.json")
    model = utils.load_model(target)[0]
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([IDS]))[0])


def _every_width(path, module):
    widths = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "embed_tokens": 8}
    bits = widths.get(path.rpartition(".")[2])
    return {"bits": bits, "group_size": 128 if bits == 2 else 64} if bits else "1.mlp.up_proj" not in path


def bitsandbytes(toy, target, **settings):
    from bitsandbytes import functional

    config = transformers.BitsAndBytesConfig(**settings)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32, device_map="cpu")
    formats.copy_small_files(source(toy), target)
    load(source(toy), quantization_config=config).save_pretrained(target)
    oracle = toys.oracle(source(toy))
    for name, weight in load(target).named_parameters():
        if getattr(weight, "quant_state", None) is not None:
            decoded = functional.dequantize_4bit(weight.data, weight.quant_state)
        elif weight.dtype == torch.int8:
            decoded = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            continue
        oracle.get_parameter(name).data.copy_(decoded.T if toy.endswith("gpt2") else decoded)
    return logits_of(oracle, IDS)


def _calibrate(module):
    """Sets a layer's scales from its extremes, as llm-compressor's plainest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, scheme = module.weight.data, module.quantization_scheme.weights
    whole = generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
    block = scheme.block_structure or (1, scheme.group_size or weight.shape[1])
    block = weight.shape if scheme.strategy == "tensor" else block
    highest = partial(torch.nn.functional.max_pool2d, kernel_size=tuple(block), ceil_mode=True)
    scale, zero = calculate_qparams(-highest(-weight[None])[0], highest(weight[None])[0], scheme, whole)
    for name, value in {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": whole}.items():
        if hasattr(module, name):
            getattr(module, name).data.copy_(value.reshape(getattr(module, name).shape))


def compressed(toy, target, cache=None, **presets):
    """Each preset, such as FP8_BLOCK, is given the pattern of the layers that it is for."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4 import base, helpers

    base.unpack_fp4_from_uint8 = partial(helpers.unpack_fp4_from_uint8, dtype=torch.float32)  # or it rounds to 16 bits
    model, groups = toys.oracle(source(toy)), {name: [f"re:.*{pattern}"] for name, pattern in presets.items()}
    config = quantization.QuantizationConfig(config_groups=groups, kv_cache_scheme=cache)
    quantization.apply_quantization_config(model, config)
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in layers.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    formats.copy_small_files(source(toy), target)
    model.save_pretrained(target)
    compressor.update_config(target)
    compressor.decompress_model(model)
    oracle = toys.oracle(source(toy))
    for name, module in layers.items():
        oracle.get_submodule(name).weight.data.copy_(module.weight)
    return logits_of(oracle, IDS)


def fp8(toy, target, **settings):
    """Transformers quantises a whole model only on a GPU, but its step for one tensor runs anywhere."""
    from types import SimpleNamespace

    from safetensors.torch import load_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config, state = transformers.FineGrainedFP8Config(**settings), load_file(source(toy) / "model.safetensors")
    chosen = {name: tensor for name, tensor in state.items() if name.endswith(("_proj", "_proj.weight"))}
    formats.copy_small_files(source(toy), target)
    state |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(chosen)
    formats.save(state, target / "model.safetensors")
    toys.edit_json(target / "config.json", quantization_config=config.to_dict())
    oracle = toys.oracle(target)
    for stack in (name for name in chosen if name.endswith("_proj")):  # on a CPU, loading drops these scales
        decoded = Fp8Dequantize(None)._dequantize_one(state[stack], state[f"{stack}_scale_inv"])
        oracle.get_parameter(stack).data.copy_(decoded)
    return logits_of(oracle, IDS)


_GEMMA3 = {"sliding_window_pattern": 2, "rope_local_base_freq": 100.0, "rope_theta": 900.0, "rope_parameters": None}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "final_logit_softcapping": None}
_GEMMA4 = {"global_head_dim": 64, "per_layer_config": None}
_MAMBA_FIRST = {"layer_types": ["mamba", "attention"]}
_PLAIN = ("qwen2", "qwen3", "qwen3-moe", "mistral", "mixtral", "smollm3", "gemma2")
_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
CASES = {
    "mlx-every-width": partial(mlx, "even", quant_predicate=_every_width),
    **{f"mlx-{m}": partial(mlx, "qwen3-moe", mode=m, group_size=None, bits=None) for m in ("mxfp4", "nvfp4", "mxfp8")},
    **{f"mlx-{toy}": partial(mlx, toy) for toy in _PLAIN},
    **{f"mlx-{toy}": partial(mlx, toy, older={"full_attention_interval": 2}) for toy in ("qwen3.5", "qwen3.5-moe")},
    "mlx-gpt-oss": partial(mlx, "gpt-oss", older={"rope_scaling": None, "rope_parameters": {"rope_theta": 500.0}}),
    "mlx-ministral3": partial(mlx, "ministral3"),
    "mlx-granite": partial(mlx, "granite", changes={"intermediate_size": 128}),
    "mlx-granite-moe": partial(
        mlx,
        "granite-moe",
        changes={"shared_intermediate_size": 0, "intermediate_size": 64},
        older={"model_type": "granitemoe"},
    ),
    "mlx-glm4-moe": partial(mlx, "glm4-moe", older={"rope_scaling": {}, "partial_rotary_factor": 0.5}),
    "mlx-minimax-m2": partial(mlx, "minimax-m2", older={"shared_intermediate_size": 0}),
    "mlx-qwen3-next": partial(mlx, "qwen3-next", older={"full_attention_interval": 2, "partial_rotary_factor": 0.5}),
    "mlx-qwen3-vl": partial(mlx, "qwen3", changes={"use_sliding_window": False}, older={"model_type": "qwen3_vl_text"}),
    "mlx-lfm2": partial(mlx, "lfm2", older={"block_dim": 64}),
    "mlx-lfm2-moe": partial(mlx, "lfm2-moe"),
    "mlx-granite-hybrid": partial(mlx, "granite-hybrid", changes={"mamba_n_groups": 1}, older=_MAMBA_FIRST),
    "mlx-granite-dense": partial(
        mlx,
        "granite-hybrid",
        changes={"mamba_n_groups": 1, "num_local_experts": 0, "intermediate_size": 64},
        older=_MAMBA_FIRST,
    ),
    "mlx-nemotron-h": partial(mlx, "nemotron-h", older={"mamba_proj_bias": True, "time_step_limit": [0.001, 1e30]}),
    "mlx-deepseek-v3": partial(mlx, "deepseek-v3", older={"rms_norm_eps": 1e-6}),
    "mlx-glm4-moe-lite": partial(mlx, "glm4-moe-lite", older={"rms_norm_eps": 1e-6, "rope_interleave": True}),
    "mlx-gemma3": partial(mlx, "gemma3", older=_GEMMA3),
    "mlx-gemma4": partial(mlx, "gemma4", older=_GEMMA4),
    "mlx-gemma4-moe": partial(mlx, "gemma4-moe", older=_GEMMA4 | {"num_global_key_value_heads": 1}),
    "mlx-phi3": partial(mlx, "phi3", changes={"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "mlx-gpt-neox": partial(mlx, "gpt-neox", changes={"intermediate_size": 256, "hidden_act": "gelu_new"}),
    "mlx-gpt2": partial(mlx, "gpt2", changes={"n_embd": 64}, quant_predicate=lambda path, _: "0.attn" not in path),
    "bitsandbytes-nf4": partial(bitsandbytes, "even", **_NF4, bnb_4bit_use_double_quant=True),
    "bitsandbytes-storage": partial(bitsandbytes, "wide-gpt2", **_NF4, bnb_4bit_quant_storage="float32"),
    "bitsandbytes-fp4": partial(bitsandbytes, "qwen3", load_in_4bit=True),
    "bitsandbytes-int8": partial(bitsandbytes, "llama", load_in_8bit=True),
    "compressed-fp8": partial(compressed, "even", FP8="[qk]_proj", FP8_DYNAMIC="[vo]_proj", FP8_BLOCK="mlp.*proj"),
    "compressed-w8a8": partial(compressed, "llama", cache={"type": "float", "num_bits": 8}, W8A8="_proj"),
    "compressed-nvfp4": partial(compressed, "even", NVFP4="_proj"),
    "compressed-mixed": partial(compressed, "even", MXFP4="q_proj", MXFP8="k_proj", W4A16_ASYM="v_proj", W4A8="o_proj"),
    "fp8-blocks": partial(fp8, "wide"),
    "fp8-exponents": partial(fp8, "qwen3-moe", weight_block_size=(32, 32), scale_fmt="ue8m0"),
    "fp8-deepseek-v3": partial(fp8, "deepseek-v3", weight_block_size=(16, 32)),
    "fp8-tensors": partial(fp8, "mistral", weight_block_size=None, activation_scheme="static"),
    "fp8-stacks": partial(fp8, "gemma4-moe", weight_block_size=(16, 32)),
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        np.save(Path(sys.argv[1], f"{name}.npy"), CASES[name](Path(sys.argv[1], name)))
