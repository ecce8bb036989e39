"""Writes a GGUF file with AutoRound. `benchmarks.quantization` runs this in the Python that has auto-round."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound  # type: ignore[import-not-found]

source, calibration, path, kind = sys.argv[1:5]
count, length, threads = map(int, sys.argv[5:])
torch.set_num_threads(threads)
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
ids = tokenizer(Path(calibration).read_text("utf-8"), return_tensors="pt").input_ids
windows = [stretch[:, :length] for stretch in ids.tensor_split(count, 1)]
light = {"iters": 50, "lr": 5e-3, "batch_size": 4}  # its default recipe takes eight times as long
rounder = AutoRound(
    model,
    tokenizer,
    f"GGUF:{kind}",
    dataset=windows,
    nsamples=count,
    seqlen=length,
    device_map="cpu",
    amp=False,
    **light,
)
with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
    rounder.quantize_and_save(folder, format=f"gguf:{kind.lower()}")
    next(Path(folder).rglob("*.gguf")).rename(path)
