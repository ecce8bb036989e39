"""A generated checkpoint for each format and variant, written once for a test run."""

import functools
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers

import tokenloom
from support import byte_folders, formats, gguf_blocks, gguf_files, mlx_folders, native, toys
from tokenloom.backends.cpu.packing import PackedMatrix, pack_in_memory

IDS = toys.random_ids(40)
_STORE = tempfile.TemporaryDirectory(prefix="tokenloom-formats-")
_LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_ROPE = {"rope_theta": 500.0, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Beside toys.TOYS, whose widths fill no whole word or block.
_MODELS = {
    "even": ("llama", _LLAMA | {"hidden_size": 128, "intermediate_size": 320}),
    "wide": ("llama", _LLAMA | {"hidden_size": 256, "intermediate_size": 512}),
    "wide-gpt2": ("gpt2", {"n_embd": 256, "n_head": 4, "n_positions": 320}),
    "wide-bloom": ("bloom", {"hidden_size": 256, "n_head": 8}),
    "nine-heads": (
        "llama",
        _LLAMA | {"hidden_size": 144, "intermediate_size": 96, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "linear-biases": (
        "llama",
        _LLAMA
        | {"hidden_size": 64, "intermediate_size": 96, "attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0}},
    ),
    "scaled": (
        "llama",
        _LLAMA
        | {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 131072}
        | {"rope_parameters": _ROPE | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}},
    ),
}


@functools.cache
def source(name):
    """A Transformers folder with a byte-level tokenizer. Do not change it."""
    folder = Path(_STORE.name, "sources", name)
    if name not in _MODELS:
        toys.write_toy(name, folder)
    else:
        family, settings = _MODELS[name]
        settings = settings | {"vocab_size": toys.VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            torch.nn.init.normal_(parameter, mean=float(is_gain), std=1.2 * config.hidden_size**-0.5)
        model.save_pretrained(folder)
    toys.write_tokenizer(folder, sentencepiece_style=False)
    return folder


def _gguf(folder, target, *kinds, **options):
    return gguf_files.decoded(folder, gguf_files.write_gguf(folder, target / "toy.gguf", kinds, **options))[0]


def _case(model, writer, *arguments, **options):
    return model, lambda target: writer(source(model), target, *arguments, **options)


_gptq, _MIXED = formats.write_gptq, {"q_proj": 2, "k_proj": 3, "up_proj": 8, "1.mlp.down_proj": None, "o_proj": 4}
CASES = {
    **{f"autogptq-{bits}": _case("even", _gptq, bits, 128) for bits in (2, 3, 4, 8)},
    **{f"act-order-{bits}": _case("even", _gptq, bits, 32, act_order=True) for bits in (2, 3, 4, 8)},
    **{f"gptqmodel-{bits}": _case("even", _gptq, bits, 64, "gptqmodel") for bits in (2, 3, 4, 8)},
    **{f"bare-{bits}": _case("bloom", _gptq, bits, 64, "bare") for bits in (2, 3, 4, 8)},
    **{
        f"mixed-{style}": _case("even", _gptq, 4, 32, style, layers=_MIXED)
        for style in ("gptqmodel", "gptqmodel-legacy")
    },
    "mixed-gptqmodel-7.0": _case("even", _gptq, 3, 32, "gptqmodel-7.0", layers={"q_proj": 3, "v_proj": None}),
    "legacy-3": _case("even", _gptq, 3, 32, "gptqmodel-legacy"),
    "v2-head": _case("llama", _gptq, 4, 32, "v2", act_order=True, layers=_MIXED, head=True),
    "symmetric-whole-rows": _case("llama", _gptq, 4, -1, sym=True),
    "groups-of-24": _case("llama", _gptq, 3, 24, "triton"),
    "gptq-gpt2": _case("gpt2", _gptq, 4, 32, act_order=True),
    "gptq-biases": _case("llama-linear-biases", _gptq, 8, 16, "v2", sym=True),
    "triton": _case("even", _gptq, 4, 128, "triton"),
    "triton-pt": _case("even", _gptq, 4, -1, "triton-pt"),
    "float-zeros": _case("llama", _gptq, 4, -1, "float-zeros"),
    "awq": _case("even", formats.write_awq, 64),
    "awq-early": _case("llama", formats.write_awq, 32, early=True),
    "compressed-4": _case("even", formats.write_compressed, 4, 32),
    "compressed-4-zeros": _case("llama", formats.write_compressed, 4, 32, sym=False, act_order=True),
    "compressed-4-old-zeros": _case("llama", formats.write_compressed, 4, 32, sym=False, packed_zeros=False),
    "compressed-8-channel": _case("llama", formats.write_compressed, 8, -1, sym=False),
    "compressed-w8a8": _case("llama", byte_folders.write_compressed, byte_folders.W8A8),
    "compressed-floats": _case("even", byte_folders.write_compressed, byte_folders.FLOATS),
    "fp8-blocks": _case("llama", byte_folders.write_fp8, [40, 32]),
    "bitsandbytes-4": _case("even", byte_folders.write_bitsandbytes),
    "bitsandbytes-8": _case("gpt2-options", byte_folders.write_bitsandbytes, 8),
    "mlx": _case("even", mlx_folders.write_mlx, mlx_folders.MODES),
    "meta-merged": _case("nine-heads", formats.write_meta, 0),
    "meta-sharded": _case("nine-heads", formats.write_meta, 3, dtype=torch.float16),
    "meta-llama3": _case("scaled", formats.write_meta, 2, llama3=True, dtype=torch.bfloat16),
    "pytorch": _case("bloom", formats.write_pytorch),
    "pytorch-sharded": _case("llama3", formats.write_pytorch, 3, pickle_protocol=4),
    "pytorch-views": _case("gpt2", formats.write_pytorch, views=True),
    "pytorch-legacy": _case("llama", formats.write_pytorch, views=True, _use_new_zipfile_serialization=False),
    "gguf-nine-heads": _case("nine-heads", _gguf, "F32"),
    "gguf-llama3": _case("llama3", _gguf, "BF16"),
    "gguf-linear-biases": _case("linear-biases", _gguf, "F16"),
    "gguf-split": _case("even", _gguf, *gguf_files.SIMPLE[::-1], tensors_per_part=8),
    "gguf-k": _case("wide", _gguf, *gguf_blocks.K_SCALES_AT),
    "gguf-iq": _case("wide", _gguf, *(kind for kind in gguf_blocks.SMALL_SCALES_AT if kind not in gguf_blocks.NEWEST)),
    "gguf-gpt2": _case("wide-gpt2", _gguf, "Q8_0", "F16", "Q4_K", "Q5_0", "Q6_K"),
    "gguf-bloom": _case("wide-bloom", _gguf, "Q6_K", "Q4_0", "Q5_K"),
}


def weights_of(matrix):
    """As the kernels see them, in the file's order of columns."""
    packed = PackedMatrix(matrix, None)
    pack_in_memory([packed], native.PORTABLE)
    values = native.read_back(native.PORTABLE, packed.args)
    return values if matrix.order is None else values[:, [list(matrix.order).index(i) for i in range(matrix.shape[1])]]


def logits_of(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def assert_matches(load, expected, ids=IDS):
    np.testing.assert_allclose(load(precision="exact").logits(ids), expected, atol=1e-3)
    assert np.sqrt(np.mean((load().logits(ids) - expected) ** 2)) < 0.06 * expected.std()


@dataclass(frozen=True)
class Case:
    folder: Path
    source: Path
    expected: np.ndarray  # transformers' logits for IDS

    def load(self, **options):
        if (self.folder / formats.BARE_FILE).exists():
            return tokenloom.load(self.source, weights_file=self.folder / formats.BARE_FILE, **options)
        return tokenloom.load(self.folder, **options)

    def copy(self, parent):
        shutil.copytree(self.folder.parent, parent / "copy")
        return replace(self, folder=parent / "copy" / self.folder.name)


@functools.cache
def case(name):
    """Change only a copy."""
    model, write = CASES[name]
    folder = Path(_STORE.name, name, "model")
    return Case(folder, source(model), logits_of(write(folder)))
