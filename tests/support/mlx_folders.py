"""Rewrites a toy's folder as mlx-lm would convert it. See `formats` for what a writer does."""

import json
import re

import numpy as np
import torch

from support import formats, small_floats, toys

_WIDTHS = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "down_proj": 8}
MODES = {"0.mlp.gate_proj": "mxfp4", "0.mlp.up_proj": "nvfp4", "0.mlp.down_proj": "mxfp8"}


def _words(fields, bits):
    return torch.tensor(formats.pack(fields, bits)).view(torch.uint32)


def _affine(weight, bits, group):
    groups = torch.tensor(weight).unflatten(1, (-1, group))
    biases = groups.amin(-1, keepdim=True).bfloat16()
    scales = ((groups.amax(-1, keepdim=True) - biases) / (2**bits - 1)).bfloat16()
    codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
    tensors = {"weight": _words(codes.flatten(1).numpy(), bits), "scales": scales[..., 0], "biases": biases[..., 0]}
    return tensors, (codes * scales + biases).flatten(1).numpy()


def _in_mode(weight, mode):
    if mode == "mxfp8":
        codes, scales, decoded = small_floats.fp8(weight, (1, 32), powers_of_two=True)
        return {"weight": codes.view(torch.uint32), "scales": scales}, decoded
    largest = float(np.abs(weight).max())
    codes, scales, decoded = small_floats.fp4(weight, largest / (6 * 448) if mode == "nvfp4" else None)
    tensors = {"weight": codes.view(torch.uint32), "scales": scales.view(torch.uint8)}
    return tensors | ({"global_scale": torch.tensor(largest)} if mode == "nvfp4" else {}), decoded


def _rearranged(state, family):
    stacks = {}
    for name in list(state):
        if expert := re.fullmatch(r"(.*)\.experts\.\d+\.(.*)", name):
            stacks.setdefault(f"{expert[1]}.switch_mlp.{expert[2]}", []).append(state.pop(name))
        elif name.endswith("conv1d.weight"):
            state[name] = state[name].mT.contiguous()
        elif family.startswith("qwen3_5") and name.endswith("norm.weight") and "linear_attn" not in name:
            state[name] = state[name] + 1
    return state | {name: torch.stack(experts) for name, experts in stacks.items()}


def write_mlx(toy_folder, target, modes=None):
    """Layers take every width, and the embedding is quantised. `modes` maps the end of a layer's name to its mode."""
    settings = {"group_size": 32, "bits": 4, "mode": "affine"}

    def packer(name, weight):
        if mode := next((mode for end, mode in (modes or {}).items() if name.endswith(end)), None):
            settings[name] = {"group_size": 16 if mode == "nvfp4" else 32, "bits": int(mode[-1]), "mode": mode}
            return _in_mode(weight, mode)
        if bits := _WIDTHS.get(name.rpartition(".")[2]):
            settings[name] = {"group_size": 32 if weight.shape[1] % 64 else 64, "bits": bits}
        own = settings.get(name, settings)
        return _affine(weight, own["bits"], own["group_size"])

    model, state = formats.rewrite(toy_folder, packer, head=True)
    table = state.pop("model.embed_tokens.weight")
    tensors, decoded = _affine(table.numpy(), 4, 32)
    table.copy_(torch.tensor(decoded))
    state |= {f"model.embed_tokens.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    formats.copy_small_files(toy_folder, target)
    toys.edit_json(target / "config.json", quantization=settings, quantization_config=settings)
    family = json.loads((target / "config.json").read_text())["model_type"]
    formats.save(_rearranged(state, family), target / "model.safetensors")
    return model
