"""Times embedding beside ONNX Runtime, and a picture's first token beside transformers. It needs `onnxruntime`."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

import tokenloom
from benchmarks.processes import measure

MINILM, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARAGRAPHS = 256
Vectors = npt.NDArray[np.float32]


def median_seconds(engines: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Alternates the engines. The first round only warms them up."""
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds + 1):
        for name, run in engines.items():
            time.sleep(0.3)  # the last one's threads stop spinning
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def onnx_embedder(file: str, texts: list[str], batch: int, threads: int) -> Callable[[], Vectors]:
    """Batches are of texts of like lengths, which is ONNX Runtime's best case."""
    import tokenizers

    onnxruntime = import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, f"onnx/{file}.onnx"), options)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    order = sorted(range(len(texts)), key=lambda index: len(tokenizer.encode(texts[index])))

    def embed() -> Vectors:
        vectors = np.empty((len(texts), 384), np.float32)
        for chosen in (order[at : at + batch] for at in range(0, len(order), batch)):
            encoded = tokenizer.encode_batch([texts[index] for index in chosen])
            ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
            (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            vectors[chosen] = (hidden * mask[..., None].astype(np.float32)).sum(1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    return embed


def embedding(text: Path, rounds: int) -> None:
    texts = [line.strip() for line in text.read_text().splitlines() if len(line) > 300][:PARAGRAPHS]
    exact = tokenloom.load(MINILM, precision="exact")
    tokens = sum(min(len(exact.encode(each, add_special_tokens=True)), 256) for each in texts)

    def ours(model: tokenloom.Model) -> Callable[[], Vectors]:
        return lambda: model.embed(texts, truncate=True)

    engines = {"Tokenloom, bits=8": ours(tokenloom.load(MINILM, bits=8)), "Tokenloom": ours(tokenloom.load(MINILM))}
    for name, file in (("int8", "model_quantized"), ("float32", "model")):
        for batch in (1, 8):
            engines[f"ONNX Runtime, {name}, batches of {batch}"] = onnx_embedder(file, texts, batch, exact.info.threads)
    expected = ours(exact)()
    print(f"| {len(texts)} paragraphs, {tokens:,} tokens | Tokens a second | Least cosine |\n| --- | ---: | ---: |")
    for name, seconds in median_seconds(engines, rounds).items():
        print(f"| {name} | {tokens / seconds:,.0f} | {(engines[name]() * expected).sum(1).min():.4f} |")


def memory(text: Path) -> None:
    words = text.read_text().split()
    with tempfile.TemporaryDirectory() as folder:
        for count in (10_000, 100_000):
            source = Path(folder, f"{count}.txt")
            source.write_text("".join(f"A {' '.join(random.sample(words, 4))}\n" for _ in range(count)))
            run = measure("-m", "tokenloom", "embed", MINILM, source, "-o", f"{source}.npy", "--bits", 8)
            print(f"{count:,} texts: a peak of {run.peak_bytes / 1e6:.0f} MB")


def pictures(rounds: int) -> None:
    import torch

    transformers = import_module("transformers")
    ours, processor = tokenloom.load(SMOLVLM, bits=8), transformers.AutoProcessor.from_pretrained(SMOLVLM)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)

    def fresh_chat() -> Any:
        picture = Image.effect_noise((30, 15), 40).convert("RGB").resize((480, 240))
        ImageDraw.Draw(picture).text((40, 60), "LOOM", fill="black", font=ImageFont.load_default(120))
        parts = [{"type": "image", "image": picture}, {"type": "text", "text": "What is written here?"}]
        return [{"role": "user", "content": parts}]

    def in_transformers() -> object:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return theirs.generate(**processor.apply_chat_template(fresh_chat(), **options), max_new_tokens=1)

    engines = {"Tokenloom": lambda: ours.generate(fresh_chat(), max_tokens=1), "transformers": in_transformers}
    own, other = median_seconds(engines, rounds).values()
    print(f"The first token about 480 by 240 pixels: {own:.1f} s, and {other:.1f} s in transformers: {other / own:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="paragraphs, one to a line, such as WikiText-2's")
    parser.add_argument("--only", choices=["embedding", "memory", "pictures"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.only in (None, "embedding"):
        embedding(options.text, options.rounds)
    if options.only in (None, "memory"):
        memory(options.text)
    if options.only in (None, "pictures"):
        pictures(options.rounds)


if __name__ == "__main__":
    main()
