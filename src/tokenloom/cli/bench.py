"""`tokenloom bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from tokenloom.cli.command import command
from tokenloom.cli.flags import JSON, LOAD_FLAGS, MODEL, flag, given
from tokenloom.cli.info import describe_backend, describe_weights
from tokenloom.errors import ArgumentError
from tokenloom.system.terminal import note, write, write_fields, write_json

if TYPE_CHECKING:
    from tokenloom.evaluate.speed import Speed
    from tokenloom.results import ModelInfo


def _counts(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number, or numbers such as 1,2,4") from None


_THREADS = flag(
    "--threads", _counts, "N,...", "Several, such as 1,2,4, are compared. Default: one for each performance core."
)


@command(
    MODEL,
    flag("--prompt-tokens", click.IntRange(1, 2**24), "N", "Default: 512, or what the window holds."),
    flag("--new-tokens", click.IntRange(1), "N", "Default: 128, or what the window holds."),
    flag("--repeats", click.IntRange(1), "N", "Rounds to take the median of. Default: 3.", default=3),
    JSON,
    *(_THREADS if each.name == "threads" else each for each in LOAD_FLAGS),
)
def bench(prompt_tokens: int | None, new_tokens: int | None, repeats: int, as_json: bool, **values: Any) -> None:
    """Measure prefill and decode speed.

    \b
    tokenloom bench HuggingFaceTB/SmolLM2-135M-Instruct --bits 4
    tokenloom bench HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 --threads 1,2,4
    """
    from tokenloom.evaluate.speed import measure
    from tokenloom.loading.loader import load
    from tokenloom.loading.options import check_threads

    if values["draft_model"] is not None:
        raise ArgumentError("bench measures without speculation. Leave out --draft-model")
    counts, runs = [check_threads(count) for count in values["threads"] or [None]], []
    for threads in counts:
        with load(values["source"], speculate=False, **given(LOAD_FLAGS, values | {"threads": threads})) as model:
            info = model.info
            room = max(1, info.usable_context_length - 1)
            note("Measuring..." if len(counts) == 1 else f"Measuring with --threads {threads}...")
            runs.append((info, measure(model, prompt_tokens or min(512, room), new_tokens or min(128, room), repeats)))
    if as_json:
        results = [asdict(speed) | {"info": asdict(info)} for info, speed in runs]
        write_json(results if len(runs) > 1 else results[0])
    elif len(runs) > 1:
        _write_scaling(runs)
    else:
        _write_one(*runs[0])


def _write_scaling(runs: "list[tuple[ModelInfo, Speed]]") -> None:
    """Writes a row for each number of threads, with its gains over the first."""
    info, first = runs[0]
    write_fields(
        {
            "Weights": describe_weights(info),
            "Back end": describe_backend(info, with_threads=False),
            "Tokens": f"{first.prompt_tokens} in prefill, {first.new_tokens} in decode",
        }
    )
    rows = [["Threads", "Prefill tokens/s", "Gain", "Decode tokens/s", "Gain", "Decode GB/s", "Memory GB/s"]]
    for info, speed in runs:
        prefill = [f"{speed.prefill_rate:.1f}", f"{speed.prefill_rate / first.prefill_rate:.2f}"]
        decode = [f"{speed.decode_rate:.1f}", f"{speed.decode_rate / first.decode_rate:.2f}"]
        memory = f"{speed.memory_bandwidth / 1e9:.1f}" if speed.memory_bandwidth else "-"
        rows.append([str(info.threads), *prefill, *decode, f"{speed.decode_bandwidth / 1e9:.1f}", memory])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    write("".join("\n" + "  ".join(map(str.rjust, row, widths)) for row in rows) + "\n")


def _write_one(info: "ModelInfo", speed: "Speed") -> None:
    from tokenloom.backends.devices import is_gpu

    share = ", from several devices"
    if speed.memory_bandwidth:
        memory = f"{info.device}'s memory" if is_gpu(info.device) else "memory"
        share = f", {speed.bandwidth_share:.0%} of the {speed.memory_bandwidth / 1e9:.1f} GB/s measured from {memory}"
    write_fields(
        {
            "Weights": describe_weights(info),
            "Back end": describe_backend(info),
            "Prefill": f"{speed.prefill_rate:.1f} tokens/s over {speed.prompt_tokens} tokens",
            "Decode": f"{speed.decode_rate:.1f} tokens/s over {speed.new_tokens} tokens",
            "Bandwidth": f"decode reads {speed.decode_bandwidth / 1e9:.1f} GB/s{share}",
        }
    )
