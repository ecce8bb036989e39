"""Measures what `fast` precision and rounding cost, as mean KL divergence in nats a token."""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
from safetensors.numpy import save_file

import tokenloom
from benchmarks import models
from tokenloom.checkpoint import hub
from tokenloom.checkpoint.safetensors import read_safetensors

MODELS = models.HUB_MODELS | {"gpt2": "openai-community/gpt2"}


def log_softmax(logits: npt.NDArray[Any]) -> npt.NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: npt.NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def mean_kl(reference: npt.NDArray[Any], other: npt.NDArray[Any]) -> float:
    p, q = log_softmax(reference), log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def write_q4_0_twin(folder: Path, target: Path) -> None:
    """A float32 model with the weights that llama.cpp's Q4_0 gives SmolLM2: Q4_0 layers and a Q8_0 embedding."""
    tensors = {}
    for name, tensor in read_safetensors(folder / "model.safetensors").items():
        tensors[name] = np.array(tensor.floats()).reshape(tensor.shape)
        if len(tensor.shape) == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if ".layers." in name else "Q8_0"]
            tensors[name] = gguf.dequantize(gguf.quantize(tensors[name], kind), kind)
    save_file(tensors, target / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(folder / name, target / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--windows", type=int, default=8, help="pieces of the text, spread over it")
    parser.add_argument("--tokens", type=int, default=512, help="in each window")
    parser.add_argument("--bits", nargs="+", type=int, default=[0, 8, 4, 3, 2], help="0 leaves the weights as they are")
    parser.add_argument("--short", action="store_true", help="leave out the 8-bit cache and llama.cpp's Q4_0")
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="GGUF files with the model's vocabulary")
    args = parser.parse_args()
    folder = hub.fetch(MODELS[args.model], None, weights=True, vet=lambda folder: None)
    ids = tokenloom.load_tokenizer(folder).encode(args.text.read_text("utf-8-sig"))
    if len(ids) < args.windows * args.tokens:
        parser.error(f"the text has {len(ids)} tokens, and {args.windows * args.tokens} are needed")
    windows = [ids[i * (len(ids) // args.windows) :][: args.tokens] for i in range(args.windows)]

    def logits(source: Path, **options: Any) -> list[npt.NDArray[np.float32]]:
        with tokenloom.load(source, **options) as model:
            return [model.logits(window) for window in windows]

    def distance(reference: list[Any], other: list[Any]) -> str:
        return f"{np.mean(list(map(mean_kl, reference, other))):.4f}"

    original = logits(folder, precision="exact")
    print("| Weights | `fast` from `exact` | From unquantised `exact` |\n| --- | ---: | ---: |")
    for bits in args.bits:
        fast = logits(folder, bits=bits or None)
        exact = logits(folder, bits=bits, precision="exact") if bits else original
        name = f"bits={bits}" if bits else "unquantised"
        print(f"| {name} | {distance(exact, fast)} | {distance(original, fast)} |", flush=True)
    for file in args.files:
        print(f"| {file.stem} | {distance(logits(file, precision='exact'), logits(file))} | |", flush=True)
    if args.short:
        return
    for bits in (16, 8):
        cached = logits(folder, precision="exact", cache_bits=bits)
        print(f"| unquantised, `exact` with cache_bits={bits} | | {distance(original, cached)} |", flush=True)
    if args.model == "gpt2":  # the twin follows SmolLM2's names
        return
    with tempfile.TemporaryDirectory() as twin:
        write_q4_0_twin(folder, Path(twin))
        print(f"| llama.cpp's Q4_0, in float32 | | {distance(original, logits(Path(twin), precision='exact'))} |")


if __name__ == "__main__":
    main()
