"""`tokenloom quantize`."""

from typing import Any

import click

from tokenloom.checkpoint.matrix import WHOLE_ROW
from tokenloom.cli.command import command
from tokenloom.cli.flags import ENCODING, JSON, LOAD_FLAGS, MODEL, flag, given, switch
from tokenloom.cli.progress import ProgressReporter, format_duration
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.terminal import write_fields, write_json

_FLAGS = [
    flag("--type", str, "TYPE", "For GGUF: Q8_0, Q4_0, IQ4_XS, Q2_K to Q6_K... Default: Q4_K_M."),
    flag("--bits", int, "2|3|4|8", "For a folder, like the next two. Default: 4."),
    flag("--group-size", int, "N", "Weights per scale, or -1 for a row. Default: 128, 64 or 32, to fit."),
    switch("--symmetric/--asymmetric", "Asymmetric gives each group a zero point. Default: symmetric."),
    flag("--method", str, "gptq|nearest", "nearest is quick, and worse. Default: gptq."),
    switch("--act-order/--no-act-order", "Round the busiest inputs first (the default)."),
    flag("--target-bits", float, "BITS", "Mix widths for this average, such as 3.5."),
    flag("--effort", int, "0..8", "More takes longer, and loses less. Default: 0."),
    flag("--adapter", str, "FOLDER|ID", "A LoRA adapter to merge first."),
    flag("--calibration", str, "FILE", "Text or JSON Lines. Default: the model writes its own."),
    ENCODING,
    flag("--samples", int, "N", "Calibration windows. Default: 48."),
    flag("--own-samples", int, "N", "Windows that the model adds to a file's. Default: a quarter as many."),
    flag("--sample-length", int, "N", "Tokens in each. Default: 512, or what the window holds."),
    flag("--seed", int, "N", "Chooses the windows. Default: 0."),
    flag("--device", str, "cpu|cuda:N|auto", "Where GPTQ runs. Default: cpu."),
    *(each for each in LOAD_FLAGS if each.name in ("threads", "revision", "ignore_own_code")),
    switch("--force", "Replace the model at OUT, or a stopped run with other options."),
]
_OUTPUT = click.Option(["-o", "--output"], metavar="OUT", required=True, help="A .gguf file, or else a GPTQ folder.")


@command(MODEL, _OUTPUT, *_FLAGS, JSON)
def quantize(source: str, output: str, as_json: bool, **values: Any) -> None:
    """Write a smaller copy of a model, as a GGUF file or a GPTQ folder.

    \b
    tokenloom quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf --type IQ4_NL

    If it is stopped, the same command resumes.
    """
    from tokenloom.quantizer import api

    with ProgressReporter() as progress:
        result = api.quantize(source, output, progress=progress, **given(_FLAGS, values))
    if as_json:
        write_json(result)
        return
    groups = f"groups of {result.group_size}" if result.group_size != WHOLE_ROW else "whole rows"
    grid = f"in {groups}, {'symmetric' if result.symmetric else 'asymmetric'}"
    loss = f"a mean KL of {result.mean_kl or 0:.3g} from the original, on {result.held_out_tokens:,} held-out tokens"
    calibrated = f", calibrated on {result.calibration_tokens:,} tokens" if result.calibration_tokens else ""
    write_fields(
        {
            "File" if result.type else "Folder": result.path,
            "Weights": f"{result.bits:.3g} bits {f'with their scales, as {result.type}' if result.type else grid}",
            "Method": result.method + calibrated,
            "Size": f"{format_bytes(result.bytes)}, from {format_bytes(result.source_bytes)}",
            "Loss": "not measured. See tokenloom perplexity --against" if result.mean_kl is None else loss,
            "Time": format_duration(result.seconds)
            + (f", resumed after {result.resumed} matrices" if result.resumed else ""),
        }
    )
