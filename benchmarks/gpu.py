"""Measures random 4-bit models on a GPU, beside transformers in 16 bits and PyTorch's int4 multiply."""

import argparse
import gc
import importlib.metadata
import importlib.util
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import tokenloom
from benchmarks import gpu_products
from benchmarks.large import ONE_B, SEVEN_B, Shape, write_random_gptq
from tokenloom.backends.devices import AUTO, CPU, is_gpu
from tokenloom.evaluate.speed import Stopwatch, memory_bandwidth
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.placement import check_devices
from tokenloom.system import host

MOST_BYTES, LEAST_DECODE_RATE, LEAST_PREFILL_RATIO = 5e9, 300, 0.9  # the first two are for 7B
Figures = dict[str, Any]


@dataclass(frozen=True)
class Case:
    shape: Shape
    prompts: Sequence[int] = (512, 2000)
    new_tokens: int = 128
    batches: Sequence[int] = (1, 16)
    product_tokens: Sequence[int] = (1, 16, 2048)


CASES = {
    "7B": Case(SEVEN_B),
    "1B": Case(ONE_B),
    "toy": Case(Shape(128, 256, 2, 4, 2, 512), (16, 40), 4, (1, 3), (1, 16)),
}


class TransformersStopwatch:
    """Stopwatch's rates for transformers in float16, as it comes: neither compiled nor with a static cache."""

    def __init__(self, shape: Shape, device: str, repeats: int) -> None:
        self._vocab_size, self._device, self._repeats = shape.vocab_size, device, repeats
        library: Any = transformers
        config = library.LlamaConfig(**shape._asdict(), eos_token_id=None, pad_token_id=0)
        with torch.device(device):
            self._model = library.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()

    def prefill_rate(self, tokens: int) -> float:
        """A bare forward pass that fills the cache and makes one row of logits, without `generate`'s own costs."""
        return self._rate(1, tokens, lambda ids: self._model(ids, use_cache=True, logits_to_keep=1).logits.argmax())

    def decode_rate(self, tokens: int, batch: int = 1) -> float:
        def generate(ids: torch.Tensor) -> Any:
            out = self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
            return out[:, tokens]  # which fails if it stopped early

        return tokens * self._rate(batch, 1, generate)

    def _rate(self, batch: int, tokens: int, run: Callable[[torch.Tensor], Any]) -> float:
        rounds = []
        for _ in range(self._repeats + 1):
            ids, start = torch.randint(self._vocab_size, (batch, tokens)), time.perf_counter()
            with torch.inference_mode():
                run(ids.to(self._device)).tolist()
            rounds.append(time.perf_counter() - start)
        return batch * tokens / statistics.median(rounds[1:])


def _rates(watch: Stopwatch | TransformersStopwatch, case: Case) -> Figures:
    return {
        "decode_rates": {batch: watch.decode_rate(case.new_tokens, batch) for batch in case.batches},
        "prefill_rates": {tokens: watch.prefill_rate(tokens) for tokens in case.prompts},
    }


def _tokenloom(folder: Path, case: Case, device: str, repeats: int, bandwidth: float) -> Figures:
    start = time.perf_counter()
    with tokenloom.load(folder, device=device, backend="torch") as model:
        info, seconds = model.info, time.perf_counter() - start
        figures = {"kernels": info.kernels, "load_seconds": seconds, **_rates(Stopwatch(model, repeats), case)}
    figures["bandwidth_share"] = figures["decode_rates"][1] * info.decode_bytes / bandwidth
    figures |= {"weight_bytes": info.weight_bytes, "cache_bytes": info.cache_bytes}
    if is_gpu(device):
        figures["peak_reserved_less_cache"] = torch.cuda.max_memory_reserved() - info.cache_bytes
        figures["peak_allocated_less_cache"] = torch.cuda.max_memory_allocated() - info.cache_bytes
    return figures


def _products(folder: Path, case: Case, device: str) -> list[Figures]:
    with torch.inference_mode():
        return [
            {"matrix": name, "rows": packed.rows, "columns": packed.columns} | row
            for name, packed in gpu_products.layer_matrices(folder, torch.device(device))
            for row in gpu_products.compare(packed, case.product_tokens)
        ]


def _sections(store: Path, options: argparse.Namespace, bandwidth: float) -> Iterator[tuple[str, str, Any]]:
    """Lists each section's model, name and call, those with targets first."""
    device, repeats = options.device, options.repeats

    def folder(name: str) -> Path:
        if not (store / name).exists():
            write_random_gptq(store / name, CASES[name].shape)
        return store / name

    def theirs(name: str) -> Figures:
        return _rates(TransformersStopwatch(CASES[name].shape, device, repeats), CASES[name])

    for name in options.models:
        yield name, "tokenloom", lambda n=name: _tokenloom(folder(n), CASES[n], device, repeats, bandwidth)
        yield name, "transformers", lambda n=name: theirs(n)
    for name in options.models:
        yield name, "products", lambda n=name: _products(folder(n), CASES[n], device)


def _machine(device: str) -> Figures:
    on_gpu = is_gpu(device)
    packages = ("torch", "transformers", *(["triton"] if on_gpu and importlib.util.find_spec("triton") else []))
    return {
        "device": device,
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "memory_bandwidth": memory_bandwidth(device, host.usable_cpus()),
    }


def run(options: argparse.Namespace) -> Figures:
    """A section that fails or finds no time left is listed in `missing`, and costs the others nothing."""
    start = time.perf_counter()
    report = _machine(options.device)
    report |= {"models": {name: {} for name in options.models}, "missing": []}
    with tempfile.TemporaryDirectory(dir=options.store) as store:
        for name, section, call in _sections(Path(store), options, report["memory_bandwidth"]):
            if (elapsed := time.perf_counter() - start) >= options.seconds:
                report["missing"].append(f"{name} {section}: no time was left")
                continue
            print(f"{elapsed:4.0f} s  {name} {section}", file=sys.stderr, flush=True)
            try:
                _start_afresh(options.device)
                report["models"][name][section] = call()
            except Exception as error:
                traceback.print_exc()
                report["missing"].append(f"{name} {section}: {type(error).__name__}: {error}")
    report["seconds"] = time.perf_counter() - start
    return report


def _start_afresh(device: str) -> None:
    gc.collect()
    if is_gpu(device):
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def targets(report: Figures) -> list[Figures]:
    """Returns the targets whose figures were measured. A CPU has none."""
    found = []

    def add(model: str, figure: str, value: float, target: float, met: bool) -> None:
        found.append({"model": model, "figure": figure, "value": value, "target": target, "met": met})

    for name, sections in report["models"].items() if report["gpu"] else ():
        ours, theirs = sections.get("tokenloom"), sections.get("transformers")
        if ours and name == "7B":
            rate, peak = ours["decode_rates"][1], ours["peak_reserved_less_cache"]
            add(name, "decode, batch 1", rate, LEAST_DECODE_RATE, rate >= LEAST_DECODE_RATE)
            add(name, "memory", peak, MOST_BYTES, peak <= MOST_BYTES)
        for tokens, rate in ours["prefill_rates"].items() if ours and theirs else ():
            ratio = rate / theirs["prefill_rates"][tokens]
            add(name, f"prefill, {tokens} tokens", ratio, LEAST_PREFILL_RATIO, ratio >= LEAST_PREFILL_RATIO)
    return found


def _model_lines(sections: Figures, goals: Figures) -> Iterator[str]:
    def verdict(figure: str, wording: Callable[[float], str]) -> str:
        goal = goals.get(figure)
        return f"  target {wording(goal['target'])}: {'met' if goal['met'] else 'MISSED'}" if goal else ""

    ours, theirs = sections["tokenloom"], sections.get("transformers")
    yield f"  {'tokens a second':<22}{'Tokenloom 4-bit':>16}{'transformers 16-bit':>21}{'ratio':>7}"
    for key, label, wording in [
        ("decode_rates", "decode, batch {}", "{} tokens a second on an H100".format),
        ("prefill_rates", "prefill, {} tokens", "a ratio of {}".format),
    ]:
        for size, rate in ours[key].items():
            beside = f"{theirs[key][size]:21.1f}{rate / theirs[key][size]:7.2f}" if theirs else ""
            yield f"  {label.format(size):<22}{rate:16.1f}{beside}{verdict(label.format(size), wording)}"
    yield f"  Kernels: {ours['kernels']}. Decoding at batch 1 uses {ours['bandwidth_share']:.0%} of the bandwidth"
    if "peak_reserved_less_cache" in ours:
        reserved, allocated = (ours[f"peak_{kind}_less_cache"] / 1e9 for kind in ("reserved", "allocated"))
        goal = verdict("memory", lambda most: f"{most / 1e9:g} GB reserved")
        yield f"  Peak GPU memory less the cache: {reserved:.2f} GB reserved, {allocated:.2f} GB allocated{goal}"


def _product_lines(rows: Sequence[Figures]) -> Iterator[str]:
    yield f"  {'microseconds':<22}{'tokens':>7}{'Tokenloom':>12}{'torch int4':>12}{'float16':>12}"
    for row in rows:
        times = "".join(f"{row[f'{name}_us']:12.1f}" for name in ("tokenloom", "int4", "float16"))
        yield f"  {row['matrix']:<7}{row['rows']:>6} x {row['columns']:<6}{row['tokens']:7}{times}"


def lines(report: Figures) -> Iterator[str]:
    place = report["gpu"] or "the CPU (not a GPU figure)"
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    yield f"Measured bandwidth of {place}: {report['memory_bandwidth'] / 1e9:.0f} GB/s. {versions}"
    for name, sections in report["models"].items():
        yield f"\n{name} on {place}"
        if "tokenloom" in sections:
            yield from _model_lines(sections, {t["figure"]: t for t in report["targets"] if t["model"] == name})
        if "products" in sections:
            yield from _product_lines(sections["products"])
    yield from (f"Not measured: {what}" for what in report["missing"])
    yield f"\nTook {report['seconds']:.0f} s"


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda, cuda:N, or cpu to try the script (default: %(default)s)")
    add("--models", nargs="+", choices=CASES, help="default: 7B and 1B, or on the CPU toy")
    add("--repeats", type=int, default=3, help="timed rounds for each rate (default: %(default)s)")
    add("--seconds", type=float, default=400, help="no section starts after this long (default: %(default)s)")
    add("--store", type=Path, help="where 5 GB of files go until the end (default: the temporary folder)")
    add("--json", action="store_true", help="print the figures as JSON, and the tables to standard error")
    options = parser.parse_args(argv)
    if options.repeats < 1 or options.device == AUTO:
        parser.error("--repeats must be at least 1, and --device must name one device")
    try:
        check_devices(checked := LoadOptions("", backend="torch", device=options.device))
        options.device = checked.device
    except tokenloom.TokenloomError as error:
        parser.error(str(error))
    options.models = options.models or (["toy"] if options.device == CPU else ["7B", "1B"])
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Fails if something was not measured, and not if a target was missed."""
    options = _options(argv)
    report = run(options)
    report["targets"] = targets(report)
    print(*lines(report), sep="\n", file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(report, indent=2))
    return 1 if report["missing"] else 0


if __name__ == "__main__":
    sys.exit(main())
