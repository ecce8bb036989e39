"""Rewrites a toy's folder in the formats that store codes as bytes. See `formats` for what a writer does."""

import itertools
import json

import numpy as np
import torch

from support import formats, small_floats, toys
from support.small_floats import largest_in_blocks, nearest, spread

_NORMAL = torch.special.ndtri(torch.cat([torch.linspace(0.0322917, 0.5, 8), torch.linspace(0.5, 0.9677083, 9)[1:]]))
_FP4 = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_LEVELS = {"nf4": _NORMAL / _NORMAL.abs().max(), "fp4": torch.cat([_FP4, -_FP4])}
_ONE = torch.ones(1)


def _finish(toy_folder, target, model, state, settings):
    formats.copy_small_files(toy_folder, target)
    toys.edit_json(target / "config.json", quantization_config=settings)
    formats.save(state, target / "model.safetensors")
    return model


def _four_bits(weight, kind, block, nested, storage):
    flat, levels = torch.tensor(weight).reshape(1, -1), _LEVELS[kind]
    scales = largest_in_blocks(flat, (1, block))
    state = {"quant_type": kind, "blocksize": block, "dtype": "float32", "shape": weight.shape}
    tensors = {"absmax": scales[0], "quant_map": levels}
    if nested:
        mean, steps = scales.mean(), torch.linspace(-1, 1, 256) ** 3
        outer = largest_in_blocks(scales - mean, (1, 256))
        each = spread(outer, (1, 256), scales.shape)
        inner = nearest((scales - mean) / each, steps)
        scales = steps[inner] * each + mean
        tensors |= {"absmax": inner[0].to(torch.uint8), "nested_absmax": outer[0], "nested_quant_map": steps}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": mean.item()}
    scales = spread(scales, (1, block), flat.shape)[0]
    codes = nearest(flat[0] / scales, levels)
    tensors[f"quant_state.bitsandbytes__{kind}"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    pairs = (codes[0::2] << 4 | codes[1::2]).to(torch.uint8).view(storage)[:, None]
    tensors = {f"weight.{name}": tensor for name, tensor in tensors.items()}
    return tensors | {"weight": pairs}, (levels[codes] * scales).reshape(weight.shape).numpy()


def write_bitsandbytes(toy_folder, target, bits=4):
    """At 4 bits, layers take turns in kind, block size, double quantisation and storage. Large blocks span rows."""
    turns = itertools.cycle(
        [("nf4", 64, True, torch.uint8), ("fp4", 128, False, torch.bfloat16), ("nf4", 256, True, torch.float32)]
    )

    def packer(name, weight):
        if bits == 4:
            return _four_bits(weight, *next(turns))
        largest = np.abs(weight).max(1, keepdims=True)
        codes = np.int8(np.rint(weight / largest * 127))
        tensors = {"weight": codes, "SCB": largest[:, 0], "weight_format": torch.tensor(0, dtype=torch.uint8)}
        return tensors, codes * largest / 127

    settings = {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4"}
    return _finish(toy_folder, target, *formats.rewrite(toy_folder, packer), settings)


def write_fp8(toy_folder, target, block=None):
    """Without a `block`, as Mistral writes it: a bfloat16 scale for each tensor, and one for its activations."""

    def packer(name, weight):
        if block:
            codes, scales, decoded = small_floats.fp8(weight, block, powers_of_two=name.endswith("o_proj"))
            return {"weight": codes, "weight_scale_inv": scales}, decoded
        codes, scales, decoded = small_floats.fp8(weight, weight.shape, torch.bfloat16)
        return {"weight": codes, "weight_scale_inv": scales[0, 0], "activation_scale": _ONE[0]}, decoded

    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return _finish(toy_folder, target, *formats.rewrite(toy_folder, packer), settings)


def write_fp8_stacks(toy_folder, target, block=None):
    """Only the experts, stacked. Without a `block`, an expert's gate, up and down each have a scale."""
    model = toys.oracle(toy_folder)
    state = dict(model.state_dict())
    for name in [name for name in state if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack = state[name]
        own = block or (stack.shape[1] // (1 + name.endswith("gate_up_proj")), stack.shape[2])
        codes, scales, decoded = zip(*(small_floats.fp8(expert.numpy(), own) for expert in stack), strict=True)
        stack.copy_(torch.tensor(np.stack(decoded)))
        state |= {name: torch.stack(codes), f"{name}_scale_inv": torch.stack(scales)}
        state[f"{name}_activation_scale"] = torch.ones(len(stack))
    return _finish(toy_folder, target, model, state, {"quant_method": "fp8", "weight_block_size": block})


def _compressed_layer(weight, scheme):
    block = scheme.get("block_structure") or (1, scheme.get("group_size") or weight.shape[1])
    block = weight.shape if scheme["strategy"] == "tensor" else block
    if scheme["num_bits"] == 4:
        divisor = np.float32([6 * 448 / np.abs(weight).max()]) if block[1] == 16 else None
        codes, scales, decoded = small_floats.fp4(weight, None if divisor is None else 1 / divisor.item())
        globals = {} if divisor is None else {"weight_global_scale": divisor, "input_global_scale": _ONE}
        return {"weight_packed": codes, "weight_scale": scales} | globals, decoded
    if scheme["type"] == "float":
        codes, scales, decoded = small_floats.fp8(weight, block, torch.float16)
        scales = scales[0] if scheme["strategy"] == "tensor" else scales
        return {"weight": codes, "weight_scale": scales, "input_scale": _ONE}, decoded
    size = scheme.get("group_size", -1)
    q = formats.quantise(weight, 8, size, np.random.default_rng(0), sym=scheme.get("symmetric", True))
    tensors = {"weight": np.int8(q.codes - 128), "weight_scale": np.float16(q.scales)}
    return tensors | {"weight_zero_point": np.int8(q.zeros - 128), "input_zero_point": np.int8([3])}, q.weights


W8A8 = {
    "self_attn": ("int", {"type": "int", "num_bits": 8, "strategy": "channel"}),
    "mlp": ("int", {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 32, "symmetric": False}),
}
FLOATS = {
    "q_proj": ("float", {"type": "float", "num_bits": 8, "strategy": "tensor"}),
    "k_proj": ("float", {"type": "float", "num_bits": 8, "strategy": "channel"}),
    "v_proj": ("float", {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [48, 48]}),
    "o_proj": ("mxfp4-pack", {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}),
    "mlp": ("nvfp4-pack", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}),
}


def write_compressed(toy_folder, target, schemes):
    """`schemes` maps a part of a layer's name to its format and its weights' scheme. The KV cache has scales too."""

    def packer(name, weight):
        return next((_compressed_layer(weight, own) for part, (_, own) in schemes.items() if part in name), None)

    model, state = formats.rewrite(toy_folder, packer)
    state |= {f"model.layers.0.self_attn.{letter}_scale": _ONE for letter in "kv"}
    rounded = {"num_bits": 8, "strategy": "tensor"}
    groups = {
        part: {"targets": [f"re:.*{part}"], "format": f"{kind}-quantized", "weights": own, "input_activations": rounded}
        for part, (kind, own) in schemes.items()
    }
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "kv_cache_scheme": rounded}
    return _finish(toy_folder, target, model, state, settings | {"config_groups": groups})


def write_compressed_granite(toy_folder, target):
    """Only the experts, in FP8 with a scale for each row. They stay stacked, under their published names."""
    model = toys.oracle(toy_folder)
    state = dict(model.state_dict())
    published = {"experts.gate_up_proj": "input_linear.weight", "experts.down_proj": "output_linear.weight"}
    for name, (own, stored) in itertools.product(list(state), published.items()):
        if name.endswith(own):
            stack, name = state.pop(name), name.replace(own, stored)
            codes, scales, decoded = small_floats.fp8(stack.flatten(0, 1).numpy(), (1, stack.shape[2]), torch.bfloat16)
            stack.copy_(torch.tensor(decoded).view_as(stack))
            state |= {name: codes.view_as(stack), f"{name}_scale": scales.view(*stack.shape[:2], 1)}
    assert any(name.endswith("input_linear.weight_scale") for name in state)
    groups = {"group_0": {"targets": ["Linear"], "weights": FLOATS["k_proj"][1]}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    return _finish(toy_folder, target, model, state, settings)
