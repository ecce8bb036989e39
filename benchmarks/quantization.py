"""Plots size against KL divergence for nearest rounding, our GPTQ and llama.cpp's files. A second run resumes."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import tokenloom
from benchmarks import models
from benchmarks.report import DOCS

OURS, OWN_TEXT, NEAREST, LLAMA_CPP = "GPTQ", "GPTQ on its own text", "nearest", "llama.cpp"
GRIDS = [(3, 64), (4, 64), (4, 32)]
CASES: list[tuple[str, Any]] = [
    *((NEAREST, grid) for grid in GRIDS),
    *((LLAMA_CPP, kind) for kind in ("Q2_K", "Q4_0", "Q3_K_M", "Q4_K_M")),
    *((OURS, grid) for grid in [*GRIDS[::-1], (3.5, 64)]),
    (OWN_TEXT, (4, 32)),
]


def _label(variant: Any) -> str:
    return variant if isinstance(variant, str) else f"{variant[0]} bits / {variant[1]}"


def _gguf(kind: str, args: argparse.Namespace) -> Path:
    """Quantises with llama.cpp, using an importance matrix from the same calibration file."""
    source, importance = models.gguf_of("135M", "BF16", args.store, None), args.store / "135M-importance.gguf"
    if not importance.exists():
        command = [args.llama_cpp / "llama-imatrix", "-m", source, "-f", args.calibration, "-o", importance]
        subprocess.run(
            [*command, "--chunks", "16", "--no-ppl", "-t", str(args.threads)], check=True, capture_output=True
        )
    path: Path = args.store / f"135M-{kind}-importance.gguf"
    command = [args.llama_cpp / "llama-quantize", "--imatrix", importance, source, path, kind, str(args.threads)]
    subprocess.run(command, check=True, capture_output=True)
    return path


def _measure(method: str, variant: Any, args: argparse.Namespace) -> dict[str, Any]:
    if method == LLAMA_CPP:
        path, seconds = _gguf(variant, args), None
    else:
        bits, group_size = variant
        options = {"bits" if isinstance(bits, int) else "target_bits": bits, "group_size": group_size}
        options |= {OURS: {"calibration": args.calibration}, NEAREST: {"method": "nearest"}, OWN_TEXT: {}}[method]
        path = args.store / f"135M-{method.replace(' ', '-')}-{bits}-{group_size}"
        seconds = tokenloom.quantize(models.SMALL, path, threads=args.threads, force=True, **options).seconds
    model = tokenloom.load(path, threads=args.threads)
    original = tokenloom.load(models.SMALL, threads=args.threads, precision="exact")
    found = tokenloom.perplexity(
        model, args.text.read_text("utf-8"), context_length=512, max_tokens=4096, second_halves=True, against=original
    )
    return {"megabytes": model.info.weight_bytes / 1e6, "kl": found.mean_kl, "seconds": seconds}


def _chart(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, style in {OURS: "o-C0", OWN_TEXT: "DC9", NEAREST: "s-C7", LLAMA_CPP: "^-C1"}.items():
        points = sorted((row["megabytes"], row["kl"], row["label"]) for row in rows if row["method"] == method)
        axes.plot([point[0] for point in points], [point[1] for point in points], style, label=method)
        for size, kl, label in points:
            axes.annotate(label, (size, kl), xytext=(5, 3), textcoords="offset points", fontsize=7)
    axes.set(xlabel="Weights in memory, MB", ylabel="Mean KL from the original, nats a token", yscale="log")
    axes.set_yticks([0.05, 0.1, 0.2, 0.5, 1], ["0.05", "0.1", "0.2", "0.5", "1"])
    axes.set_title("SmolLM2-135M-Instruct on WikiText-2")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenloom"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("text", type=Path, help="to measure on")
    parser.add_argument("llama_cpp", type=Path, help="the folder with llama-imatrix and llama-quantize")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(CASES)), help="cases, by their number")
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE)
    parser.add_argument("--chart", type=Path, nargs="?", const=DOCS / "quantization.svg")
    args, rows = parser.parse_args(), []
    print("| Method | Bits / group | MB | Mean KL |\n| --- | --- | ---: | ---: |")
    for method, variant in (CASES[index] for index in args.only):
        record = args.store / f"kl-{method}-{_label(variant).replace(' / ', '-')}.json"
        if not record.exists():
            record.write_text(json.dumps(_measure(method, variant, args)))
        rows.append(row := json.loads(record.read_text()) | {"method": method, "label": _label(variant)})
        print(f"| {method} | {row['label']} | {row['megabytes']:.1f} | {row['kl']:.3f} |", flush=True)
    if args.chart:
        _chart(rows, args.chart)


if __name__ == "__main__":
    main()
