"""The models that are measured, as Transformers folders and as GGUF files with the same weights."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt

from benchmarks.shapes import SHAPES, Shape
from tokenloom.checkpoint import hub
from tokenloom.checkpoint.safetensors import read_safetensors

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUB_MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
NAMES = [*HUB_MODELS, "1B", *SHAPES]
DEFAULT_STORE = Path(__file__).parent.parent / "build" / "benchmarks"


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    print(f"Writing {path}", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    yield partial
    partial.rename(path)


def _write_random_1b(folder: Path) -> None:
    """TinyLlama's shape with SmolLM2's vocabulary."""
    import torch
    import transformers

    config = transformers.LlamaConfig.from_dict(
        {
            "hidden_size": 2048,
            "intermediate_size": 5632,
            "num_hidden_layers": 22,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "vocab_size": 49152,
            "max_position_embeddings": 8192,
        }
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)  # type: ignore[no-untyped-call]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(folder_of("135M", folder.parent) / name, folder / name)


def folder_of(name: str, store: Path) -> Path:
    if name in HUB_MODELS:
        return hub.fetch(HUB_MODELS[name], None, weights=True, vet=lambda folder: None)
    if not (store / name).exists():
        with whole_or_absent(store / name) as partial:
            _write_random_1b(partial)
    return store / name


def fp8_folder_of(name: str, store: Path) -> Path:
    """The layers are in FP8 with a scale for each block of 128 by 128, as Qwen publishes them."""
    if not (path := store / f"{name}-FP8").exists():
        import transformers
        from safetensors.torch import load_file, save_file
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        source, settings = folder_of(name, store), transformers.FineGrainedFP8Config()
        state = load_file(source / "model.safetensors")
        step: Any = Fp8Quantize(SimpleNamespace(quantization_config=settings))  # type: ignore[no-untyped-call]
        state |= step.convert({key: [value] for key, value in state.items() if "_proj" in key})
        config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings.to_dict()}
        with whole_or_absent(path) as partial:
            shutil.copytree(source, partial, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
            (partial / "config.json").write_text(json.dumps(config))
            save_file(state, partial / "model.safetensors")
    return path


def prefill_work(folder: Path) -> int:
    """The matrices' multiply-adds for a prompt's token. In the last layer it needs only the attention's inputs."""
    last = json.loads((folder / "config.json").read_text())["num_hidden_layers"] - 1
    return sum(
        tensor.size
        for name, tensor in read_safetensors(folder / "model.safetensors").items()
        if "_proj" in name and not re.search(rf"\.{last}\.(mlp|self_attn\.o_proj)", name)
    )


def work_of(name: str, store: Path) -> int:
    return SHAPES[name].prefill_work if name in SHAPES else prefill_work(folder_of(name, store))


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    stored = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
    special = {token["id"] for token in stored["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if id in special else "NORMAL"] for id in range(len(tokens))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_tensor(writer: gguf.GGUFWriter, name: str, values: npt.NDArray[np.float32], kind: str) -> None:
    """Outside the layers, a quantised matrix is Q8_0."""
    stored = gguf.GGMLQuantizationType[kind if name.startswith("blk.") or kind in ("F32", "BF16") else "Q8_0"]
    writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)


def _finish(writer: gguf.GGUFWriter, kind: str) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_shape(shape: Shape, tokenizer: Path, path: Path, kind: str) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    for key, value in shape.keys.items():
        stored = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, stored)
    _add_tokenizer(writer, tokenizer)
    for name, values, is_matrix in shape.tensors():
        _add_tensor(writer, name, values, kind if is_matrix else "F32")
    _finish(writer, kind)


def _write_gguf(folder: Path, path: Path, kind: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads, key_heads, layers = (config[f"num_{n}"] for n in ("attention_heads", "key_value_heads", "hidden_layers"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    _add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in read_safetensors(folder / "model.safetensors").items():
        values = np.array(tensor.floats()).reshape(tensor.shape)
        if count := {"q_proj": heads, "k_proj": key_heads}.get(name.split(".")[-2]):  # GGUF rotates neighbours
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = str(names.get_name(name, try_suffixes=(".weight",)))
        _add_tensor(writer, stored, values, "F32" if values.ndim == 1 else kind)
    _finish(writer, kind)


def _write_random_codes(like: Path, path: Path, kind: str) -> None:
    """Copies a file, with random blocks of an IQ type in its layers. Searching the codebooks would take an hour."""
    reader, writer, rng = gguf.GGUFReader(like), gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        data, stored = tensor.data, tensor.tensor_type
        if tensor.name.startswith("blk.") and data.ndim == 2:
            stored = gguf.GGMLQuantizationType[kind]
            block, size = gguf.GGML_QUANT_SIZES[stored]
            data = rng.integers(0, 256, (len(data), int(tensor.shape[0]) // block, size), np.uint8)
            data[..., :2] = np.array([2e-4], np.float16).view(np.uint8)
            data = data.reshape(len(data), -1)
        writer.add_tensor(tensor.name, data, raw_dtype=stored)
    _finish(writer, kind)


def gguf_of(name: str, kind: str, store: Path, quantizer: Path | None) -> Path:
    """Quantised by llama-quantize. Without it, the gguf package does the layers and the head is Q8_0."""
    path = store / f"{name}-{kind}{'' if quantizer or kind == 'BF16' else '-plain'}.gguf"
    if not path.exists():
        with whole_or_absent(path) as partial:
            if kind.startswith("IQ"):
                _write_random_codes(gguf_of(name, "Q2_K", store, quantizer), partial, kind)
            elif quantizer and kind != "BF16":
                source = gguf_of(name, "BF16", store, quantizer)
                subprocess.run([quantizer, source, partial, kind], check=True, capture_output=True)
            elif name in SHAPES:
                _write_shape(SHAPES[name], folder_of("135M", store), partial, kind)
            else:
                _write_gguf(folder_of(name, store), partial, kind)
    return path
