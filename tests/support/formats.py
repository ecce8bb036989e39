"""Rewrites a toy's folder in the other formats, with packing code that shares nothing with the loaders.

Each writer fills the folder `target`, and returns a transformers model that has the weights which the files stand for.
"""

import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from support import toys, vocabularies

BARE_FILE = "bare.pt"
_GPTQMODEL = {"gptqmodel": "7.4.0", "gptqmodel-7.0": "7.0.0", "gptqmodel-legacy": "2.2.0", "v2": "7.4.0"}
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
_KEPT_FLOAT = ("g_proj", "router.proj", "shared_expert_gate", "in_proj_a", "in_proj_b", "block_inject_weight")
_HUB_NAMES = {"mixtral": (r"\.mlp\.", ".block_sparse_moe."), "gpt_neox": ("^lm_head", "embed_out")}
_WHOLE_WORD = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}


def pack(fields, bits):
    """Each row as one stream of bits, lowest first, padded to whole words."""
    stream = (fields.astype(np.int64)[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))).reshape(len(fields), -1, 32)
    return (stream << np.arange(32)).sum(-1).astype(np.uint32).view(np.int32)


@dataclass
class Quantised:
    codes: np.ndarray  # [outputs, inputs]
    scales: np.ndarray  # [outputs, groups], as float32
    zeros: np.ndarray  # [outputs, groups]
    group_of: np.ndarray  # [inputs]

    @property
    def weights(self):
        return self.scales[:, self.group_of] * (self.codes - self.zeros[:, self.group_of]).astype(np.float32)


def quantise(weight, bits, group_size, rng, *, sym=False, act_order=False, lowest_zero=0, scale_type=torch.float16):
    """Zero points lie near the middle, but for a few at either end of their range."""
    outputs, inputs = weight.shape
    group_of = np.arange(inputs) // (inputs if group_size == -1 else group_size)
    group_of = rng.permutation(group_of) if act_order else group_of
    shape, top, middle = (outputs, group_of.max() + 1), 2**bits - 1, 2 ** (bits - 1)
    scales = torch.tensor(weight.std() * rng.uniform(3, 6, shape) / top).to(scale_type).float().numpy()
    zeros = rng.choice([lowest_zero, middle - 1, middle, middle + 1, top], shape, p=[0.05, 0.3, 0.3, 0.3, 0.05])
    zeros = np.full(shape, middle) if sym else zeros
    codes = np.clip(np.rint(weight / scales[:, group_of]) + zeros[:, group_of], 0, top).astype(np.int64)
    return Quantised(codes, scales, zeros, group_of)


def _unstack_experts(model, state):
    """Quantisers store experts one by one. Gives each new layer's name, and a view of its weight in the model."""
    layers, family = {}, model.config.model_type
    for name in [key.removesuffix(".gate_up_proj") for key in state if key.endswith("experts.gate_up_proj")]:
        both, down = state.pop(f"{name}.gate_up_proj"), state.pop(f"{name}.down_proj")
        if family == "gpt_oss":
            stacks = both.mT[:, 0::2], both.mT[:, 1::2], down.mT
            bias = state.pop(f"{name}.gate_up_proj_bias")
            biases = bias[:, 0::2], bias[:, 1::2], state.pop(f"{name}.down_proj_bias")
            for part, stack in zip(_EXPERT_PARTS, biases, strict=True):
                state |= {f"{name}.{i}.{part}.bias": each.contiguous() for i, each in enumerate(stack)}
        else:
            stacks = *both.chunk(2, 1), down
        for part, stack in zip(("w1", "w3", "w2") if family == "mixtral" else _EXPERT_PARTS, stacks, strict=True):
            layers |= {f"{name}.{i}.{part}": each for i, each in enumerate(stack)}
    for name in [key for key in state if key.endswith(("experts.up_proj", "experts.down_proj"))]:  # with no gates
        layers |= {name.replace("experts.", f"experts.{i}."): each for i, each in enumerate(state.pop(name))}
    state |= {f"{name}.weight": weight.contiguous() for name, weight in layers.items()}
    return layers


def rewrite(toy_folder, packer, head=False):
    """`packer(name, weight)` gives a layer's tensors and the weights that they stand for, or None to leave it."""
    model = toys.oracle(toy_folder)
    if head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    state = dict(model.state_dict())
    layers = {
        name: module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and not name.endswith(_KEPT_FLOAT)
        and (head or module is not model.get_output_embeddings())
    }
    for name, weight in (layers | _unstack_experts(model, state)).items():
        if packed := packer(name, weight.numpy()):
            del state[f"{name}.weight"]
            state |= {f"{name}.{key}": torch.as_tensor(value).contiguous() for key, value in packed[0].items()}
            weight.copy_(torch.tensor(packed[1]))
    if old := _HUB_NAMES.get(model.config.model_type):
        state = {re.sub(*old, name): tensor for name, tensor in state.items()}
    return model, state


def copy_small_files(toy_folder, target):
    shutil.copytree(toy_folder, target, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True)


def save(state, path):
    save_file({name: tensor.clone() for name, tensor in state.items()}, path)


def _stored_zeros(zeros, bits, style, top_bits):
    """From [groups, outputs]. Before 7.3.2, GPTQModel treated every layer as if it had the top-level bits."""
    words = pack(zeros, bits)
    if style == "v2":
        return words
    rule = top_bits if style in ("gptqmodel-7.0", "gptqmodel-legacy") else bits
    if style == "gptqmodel-legacy" or (style in _GPTQMODEL and rule != 3):
        return (words.view(np.uint32) - np.resize(np.uint32(_WHOLE_WORD[rule]), words.shape[1])).view(np.int32)
    if rule == bits:
        return pack((zeros - 1) % 2**bits, bits)
    streams = [int.from_bytes(row.tobytes(), "little") for row in words]
    return pack(np.array([[(s >> at) - 1 & 7 for at in range(0, 32 * words.shape[1], 3)] for s in streams]), 3)


def write_gptq(
    toy_folder, target, bits=4, group_size=32, style="autogptq", *, sym=False, act_order=False, layers=None, head=False
):
    """`layers` maps the end of a layer's name to its own bits, or to None for float. `head` packs lm_head. Styles:

    autogptq          quantize_config.json and a weights file with a name of its own
    gptqmodel         version 1 zeros, as written now; or by "gptqmodel-7.0" or "gptqmodel-legacy"
    v2                GPTQModel's true zeros
    triton            quant_config.json and model.safetensors; "triton-pt" has model.pt
    bare              only target / BARE_FILE, as BELLE writes it: load it as the weights_file of `toy_folder`
    float-zeros       the same from early GPTQ-for-LLaMa, which has no groups
    """
    rng, layers = np.random.default_rng(bits), layers or {}
    bare, triton = style in ("bare", "float-zeros"), style.startswith("triton")
    options = {"sym": sym, "act_order": act_order, "lowest_zero": int(style not in _GPTQMODEL)}
    scale_type = torch.float32 if bare else torch.float16

    def packer(name, weight):
        own = next((value for end, value in layers.items() if name.endswith(end)), bits)
        if own is None:
            return None
        q = quantise(weight, own, -1 if style == "float-zeros" else group_size, rng, scale_type=scale_type, **options)
        tensors = {"qweight": pack(q.codes, own).T}
        if style == "float-zeros":
            return tensors | {"scales": q.scales, "zeros": q.scales * q.zeros.astype(np.float32)}, q.weights
        tensors["qzeros"] = _stored_zeros(q.zeros.T, own, style, bits)
        tensors["scales"] = torch.tensor(q.scales.T).to(scale_type)
        return tensors | ({} if bare or triton else {"g_idx": q.group_of.astype(np.int32)}), q.weights

    model, state = rewrite(toy_folder, packer, head)
    if style not in _GPTQMODEL:  # the older packers give every layer a bias
        for name in [name for name in state if name.endswith(".qweight")]:
            state.setdefault(name.replace("qweight", "bias"), torch.zeros(state[name].shape[1], dtype=scale_type))
    target.mkdir(parents=True, exist_ok=True)
    if bare:
        torch.save(state, target / BARE_FILE)
        return model

    copy_small_files(toy_folder, target)
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": act_order}
    if triton:
        (target / "quant_config.json").write_text(json.dumps({"wbits": bits, "groupsize": group_size}))
        torch.save(state, target / "model.pt") if style == "triton-pt" else save(state, target / "model.safetensors")
    elif style == "autogptq":
        (target / "quantize_config.json").write_text(json.dumps(settings))
        save(state, target / f"gptq_model-{bits}bit-{group_size}g.safetensors")
    else:
        settings |= {
            "quant_method": "gptq",
            "checkpoint_format": "gptq_v2" if style == "v2" else "gptq",
            "lm_head": head,
            "dynamic": {f"{'+' if own else '-'}:.*{end}": {"bits": own} if own else {} for end, own in layers.items()},
            "meta": {"quantizer": [f"gptqmodel:{_GPTQMODEL[style]}"]},
        }
        toys.edit_json(target / "config.json", quantization_config=settings)
        save(state, target / "model.safetensors")
    return model


def write_awq(toy_folder, target, group_size=32, *, early=False):
    rng = np.random.default_rng(0)

    def across(fields):
        return pack(fields.reshape(len(fields), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape), 4)

    def packer(name, weight):
        if name.endswith("0.self_attn.v_proj"):
            return None
        q = quantise(weight, 4, group_size, rng)
        return {"qweight": across(q.codes.T), "qzeros": across(q.zeros.T), "scales": np.float16(q.scales.T)}, q.weights

    model, state = rewrite(toy_folder, packer)
    copy_small_files(toy_folder, target)
    if early:
        settings = {"w_bit": 4, "q_group_size": group_size, "zero_point": True, "version": "GEMM"}
        (target / "quant_config.json").write_text(json.dumps(settings))
        torch.save(state, target / "pytorch_model.bin")
    else:
        settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
        toys.edit_json(target / "config.json", quantization_config=settings)
        save(state, target / "model.safetensors")
    return model


def write_compressed(toy_folder, target, bits=4, group_size=32, *, sym=True, act_order=False, packed_zeros=True):
    rng = np.random.default_rng(0)

    def packer(name, weight):
        q = quantise(weight, bits, group_size, rng, sym=sym, act_order=act_order, scale_type=torch.bfloat16)
        tensors = {
            "weight_packed": pack(q.codes, bits),
            "weight_scale": torch.tensor(q.scales).bfloat16(),
            "weight_shape": np.int64(weight.shape),
        }
        if not sym:
            zeros = pack(q.zeros.T, bits).T if packed_zeros else np.int8(q.zeros - 2 ** (bits - 1))
            tensors["weight_zero_point"] = zeros
        return tensors | ({"weight_g_idx": np.int32(q.group_of)} if act_order else {}), q.weights

    model, state = rewrite(toy_folder, packer)
    copy_small_files(toy_folder, target)
    scheme = {"type": "int", "num_bits": bits, "symmetric": sym}
    scheme |= {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": None}},
        "ignore": ["lm_head"],
    }
    toys.edit_json(target / "config.json", quantization_config=settings)
    save(state, target / "model.safetensors")
    return model


def write_mxfp4(toy_folder, target):
    """gpt-oss with random experts, as it is published. Transformers' own code says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, generator = toys.oracle(toy_folder), torch.Generator().manual_seed(0)
    state = dict(model.state_dict())
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        stack = state.pop(name)
        shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
        blocks = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 123, shape, dtype=torch.uint8, generator=generator)
        scales[:, 0, 0], scales[:, 1, 0] = 0, 1
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        state |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    copy_small_files(toy_folder, target)
    toys.edit_json(target / "config.json", quantization_config={"quant_method": "mxfp4"})
    save(state, target / "model.safetensors")
    return model


def write_pytorch(toy_folder, target, shards=1, *, views=False, **save_options):
    """With `views`, the tensors are transposed, strided and offset windows on one storage."""
    model = toys.oracle(toy_folder)
    state = model.state_dict()
    if views:
        storage, at = torch.zeros(3 + 2 * sum(tensor.numel() for tensor in state.values())), 3
        for index, (name, tensor) in enumerate(state.items()):
            window = storage[at:][: 2 * tensor.numel()]
            window = window[::2] if index % 3 else window[: tensor.numel()]
            window = window.view(tensor.shape[::-1]).t() if index % 2 else window.view(tensor.shape)
            state[name], at = window.copy_(tensor), at + 2 * tensor.numel()
    copy_small_files(toy_folder, target)
    if shards == 1:
        torch.save(state, target / "pytorch_model.bin", **save_options)
        return model
    files = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, target / file, **save_options)
    (target / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return model


def rotary_pairs(weight, heads):
    """From Transformers' rows, which rotate i with i + head_dim / 2, to rows that rotate neighbours."""
    first, second = weight.reshape(heads, 2, -1, *weight.shape[1:]).unbind(1)
    return torch.stack([first, second], 2).reshape(weight.shape)


def write_meta(toy_folder, target, shards=1, *, llama3=False, dtype=torch.float32):
    """A Llama toy as consolidated.NN.pth, or as state_dict.pth if `shards` is 0.

    A SentencePiece tokenizer.model, which is not the toy's tokenizer, goes in the folder above `target`.
    """
    model = toys.oracle(toy_folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    config, state = model.config, model.state_dict()
    named = {
        "tok_embeddings": (state["model.embed_tokens.weight"], 0 if llama3 else 1),
        "norm": (state["model.norm.weight"], None),
        "output": (state["lm_head.weight"], 0),
    }
    for i, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        named |= {
            f"layers.{i}.attention.wq": (rotary_pairs(attention.q_proj.weight, config.num_attention_heads), 0),
            f"layers.{i}.attention.wk": (rotary_pairs(attention.k_proj.weight, config.num_key_value_heads), 0),
            f"layers.{i}.attention.wv": (attention.v_proj.weight, 0),
            f"layers.{i}.attention.wo": (attention.o_proj.weight, 1),
            f"layers.{i}.feed_forward.w1": (mlp.gate_proj.weight, 0),
            f"layers.{i}.feed_forward.w2": (mlp.down_proj.weight, 1),
            f"layers.{i}.feed_forward.w3": (mlp.up_proj.weight, 0),
            f"layers.{i}.attention_norm": (layer.input_layernorm.weight, None),
            f"layers.{i}.ffn_norm": (layer.post_attention_layernorm.weight, None),
        }
    target.mkdir(parents=True, exist_ok=True)
    named = {name: (tensor.to(dtype), axis) for name, (tensor, axis) in named.items()}
    for shard in range(shards or 1):
        part = {
            f"{name}.weight": (tensor if axis is None else tensor.tensor_split(shards or 1, axis)[shard])
            .detach()
            .clone()
            for name, (tensor, axis) in named.items()
        }
        file = f"consolidated.{shard:02}.pth" if shards else "state_dict.pth"
        torch.save(part | {"rope.freqs": torch.ones(config.head_dim // 2)}, target / file)
    params = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size if llama3 else -1,
        "ffn_dim_multiplier": (config.intermediate_size - 3) / (8 * config.hidden_size // 3),
        "multiple_of": 8,
    }
    scaled = {"use_scaled_rope": True} if config.rope_parameters["rope_type"] == "llama3" else {}
    (target / "params.json").write_text(json.dumps(params | scaled))
    vocabularies.write_sentencepiece(target.parent / "tokenizer.model", min(config.vocab_size, 900))
    return model
