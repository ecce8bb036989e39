"""Measures loading a 4-bit GPTQ model of 7B shape, and the speed of one of 1B shape."""

import argparse
import json
import math
import statistics
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

import tokenloom
from benchmarks.processes import measure

GROUP = 128
_ITEM_BYTES = {"F16": 2, "I32": 4}
_LOAD = """
import sys, time
start = time.perf_counter()
import tokenloom
model = tokenloom.load(sys.argv[1])
seconds = time.perf_counter() - start
model.generate([5, 6, 7], max_tokens=4, ignore_eos=True)
print(seconds)
"""


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SEVEN_B = Shape(4096, 11008, 32, 32, 32, 32000)
ONE_B = Shape(2048, 5632, 22, 32, 4, 49152)


def _tensors(shape: Shape) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    width, inner, layers, heads, key_heads, vocab_size = shape
    keys = width // heads * key_heads
    sizes = {"self_attn.q": (width, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    sizes |= {"self_attn.o": (width, width), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    sizes |= {"mlp.down": (width, inner)}
    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", "F16", (vocab_size, width)
    yield "model.norm.weight", "F16", (width,)
    for layer in (f"model.layers.{i}" for i in range(layers)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"{layer}.{name}.weight", "F16", (width,)
        for name, (outputs, inputs) in sizes.items():
            yield f"{layer}.{name}_proj.qweight", "I32", (inputs // 8, outputs)
            yield f"{layer}.{name}_proj.qzeros", "I32", (inputs // GROUP, outputs // 8)
            yield f"{layer}.{name}_proj.scales", "F16", (inputs // GROUP, outputs)
            yield f"{layer}.{name}_proj.g_idx", "I32", (inputs,)


def _values(name: str, shape: tuple[int, ...], rng: np.random.Generator, act_order: bool) -> Any:
    size = math.prod(shape)
    if name.endswith("g_idx"):
        # Layers with the same input see the same activations, so a quantiser gives them the same order.
        shared = name.rsplit(".", 2)[0] if name.split(".")[-2] not in ("o_proj", "down_proj") else name
        columns = np.random.default_rng(list(shared.encode())).permutation(size) if act_order else np.arange(size)
        return (columns // GROUP).astype(np.int32)
    if name.endswith("norm.weight"):
        return np.ones(size, np.float16)
    if name.endswith("scales"):
        return rng.uniform(0.002, 0.004, size).astype(np.float16)
    if name.endswith(".weight"):
        return rng.bit_generator.random_raw(size // 4).view(np.uint16) & 0x83FF | 0x2400  # 1/64 to 1/32, either sign
    words = rng.bit_generator.random_raw(size // 2).view(np.uint32)
    return words if name.endswith("qweight") else words & 0x11111111 | 0x66666666  # zeros of 7 and 8, less one


def write_random_gptq(folder: Path, shape: Shape, act_order: bool = False) -> Path:
    """Writes a random GPTQ model, one tensor in memory at a time, and returns its weights file."""
    folder.mkdir(parents=True)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": act_order, "sym": False}
    config = {"model_type": "llama", **shape._asdict(), "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({str(id): id for id in range(shape.vocab_size)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))

    entries, end = {}, 0
    for name, dtype, sizes in _tensors(shape):
        start, end = end, end + math.prod(sizes) * _ITEM_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": sizes, "data_offsets": [start, end]}
    header, rng = json.dumps(entries).encode(), np.random.default_rng(0)
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name, _, sizes in _tensors(shape):
            file.write(_values(name, sizes, rng, act_order))
    return folder / "model.safetensors"


def _loading(store: Path, rounds: int) -> None:
    size = write_random_gptq(store / "7B", SEVEN_B, act_order=True).stat().st_size
    runs = [measure("-c", _LOAD, store / "7B") for _ in range(rounds)]
    seconds, peak = statistics.median(float(run.output) for run in runs), max(run.peak_bytes for run in runs)
    print(f"7B, a file of {size / 1e6:.0f} MB: loads in {seconds:.1f} s (target 15 s)")
    print(f"Peak memory {peak / 1e6:.0f} MB (target {1.1 * size / 1e6 + 300:.0f} MB)", flush=True)


def _ratios(first: Path, second: Path, rounds: int) -> str:
    """Returns the second model's rates over the first's. Short runs take turns, so that both meet the same load."""
    models, rng = [tokenloom.load(source, speculate=False) for source in (first, second)], np.random.default_rng(0)

    def rates(model: tokenloom.Model) -> tuple[float, float]:
        timings = model.generate(rng.integers(0, 30000, 128), max_tokens=17, temperature=0, ignore_eos=True).timings
        return timings.prefill_rate, timings.decode_rate

    pairs = np.array([[rates(model) for model in models] for _ in range(4 * rounds)])
    prefill, decode = np.median(pairs[:, 1] / pairs[:, 0], axis=0)
    return f"{prefill:.2f} times the prefill rate and {decode:.2f} times the decode rate"


def _speed(store: Path, rounds: int, against: Path | None) -> None:
    plain, ordered = (write_random_gptq(store / f"1B-{on}", ONE_B, on).parent for on in (False, True))
    print(f"1B with activation order has {_ratios(plain, ordered, rounds)} of 1B without", flush=True)
    if against:
        print(f"1B without has {_ratios(against, plain, rounds)} of {against.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--store", type=Path, help="where 4 GB of files go until the end (default: the temporary folder)"
    )
    parser.add_argument("--against", type=Path, help="another model of 1B shape to compare with, such as in Q4_0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.store) as store:
        _loading(Path(store), options.rounds)
    with tempfile.TemporaryDirectory(dir=options.store) as store:
        _speed(Path(store), options.rounds, options.against)


if __name__ == "__main__":
    main()
