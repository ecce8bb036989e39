"""`tokenloom quantize`."""

from dataclasses import asdict
from typing import Any

import click

from tokenloom.cli.command import Command
from tokenloom.cli.flags import JSON, MODEL, encoding_flag, flag, given, switch
from tokenloom.cli.progress import format_duration, show_progress
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.terminal import write_fields, write_json

_FLAGS = [
    flag("--bits", int, "2|3|4|8", "The width of the weights: 4 unless set."),
    flag("--group-size", int, "N", "Weights that share a scale, or -1 for a row. 128, 64 or 32 to fit, unless set."),
    click.Option(
        ["--symmetric/--asymmetric"],
        default=None,
        help="Asymmetric gives each group its own zero point. Symmetric unless set.",
    ),
    flag("--method", str, "gptq|nearest", "gptq unless set. nearest is quick, worse, and needs no PyTorch."),
    click.Option(["--act-order/--no-act-order"], default=None, help="Round the busiest inputs first. On unless set."),
    flag("--target-bits", float, "BITS", "Choose each layer's bits for this average, such as 3.5."),
    flag("--calibration", str, "FILE", "Text or JSON Lines. Unless set, the model writes its own."),
    encoding_flag("the calibration file"),
    flag("--samples", int, "N", "Calibration windows: 48 unless set."),
    flag("--sample-length", int, "N", "Tokens in each: 512 unless set, or what the window holds."),
    flag("--seed", int, "N", "Chooses the calibration windows. 0 unless set."),
    flag("--device", str, "cpu|cuda:N|auto", "Where GPTQ runs: cpu unless set."),
    flag("--threads", int, "N", "Every CPU that this process may use, unless set."),
    flag("--revision", str, "NAME", "A branch, tag or commit on the hub."),
    switch("--ignore-own-code", "Quantise a checkpoint that names its own class as its stock family."),
    switch("--force", "Replace the model in DIR, or the work of a stopped run with other options."),
]


@click.command(
    cls=Command,
    params=[
        MODEL,
        click.Option(["-o", "--output"], metavar="DIR", required=True, help="The folder to write."),
        *_FLAGS,
        JSON,
    ],
)
def quantize(source: str, output: str, as_json: bool, **values: Any) -> None:
    """Write a smaller copy of a model, as a GPTQ folder.

    \b
    tokenloom quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-4bit

    If it is stopped, the same command resumes.
    """
    from tokenloom.quantizer import api

    with show_progress() as progress:
        result = api.quantize(source, output, progress=progress, **given(_FLAGS, values))
    if as_json:
        write_json(asdict(result))
        return
    groups = f"groups of {result.group_size}" if result.group_size > 0 else "whole rows"
    calibrated = f", calibrated on {result.calibration_tokens:,} tokens" if result.calibration_tokens else ""
    write_fields(
        {
            "Folder": result.path,
            "Weights": f"{result.bits:.3g} bits in {groups}, {'symmetric' if result.symmetric else 'asymmetric'}",
            "Method": result.method + calibrated,
            "Size": f"{format_bytes(result.bytes)}, from {format_bytes(result.source_bytes)}",
            "Time": format_duration(result.seconds)
            + (f", resumed after {result.resumed} matrices" if result.resumed else ""),
        }
    )
