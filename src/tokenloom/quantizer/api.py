"""`tokenloom.quantize`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tokenloom.inputs import checks
from tokenloom.inputs.text_files import check_encoding
from tokenloom.loading.options import check_threads
from tokenloom.loading.sources import Source


@dataclass(frozen=True)
class Quantized:
    """What `quantize` wrote."""

    path: str
    method: str
    bits: float  # of the codes, averaged over the layers' weights
    group_size: int
    symmetric: bool
    bytes: int
    source_bytes: int
    calibration_tokens: int
    resumed: int  # matrices that an earlier run had finished
    seconds: float


def quantize(
    source: Source,
    output: Source,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    method: str = "gptq",
    act_order: bool | None = None,
    target_bits: float | None = None,
    calibration: Source | None = None,
    encoding: str | None = None,
    samples: int | None = None,
    sample_length: int | None = None,
    seed: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    revision: str | None = None,
    ignore_own_code: bool = False,
    force: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
    **unknown: NoReturn,
) -> Quantized:
    """Writes a model as a GPTQ folder, at 4 bits unless told otherwise. docs/quantize.md describes the options."""
    arguments = dict(locals())
    from tokenloom.quantizer.original import read_float_model
    from tokenloom.quantizer.run import Quantizer
    from tokenloom.quantizer.settings import read_device, read_settings
    from tokenloom.quantizer.workspace import Workspace, folder_bytes

    checks.known_names(unknown, quantize.__kwdefaults__ or {})
    settings = read_settings(arguments)
    check_encoding(encoding)
    if progress is not None and not callable(progress):
        checks.refuse("progress", progress, "a function of a task's name, the steps done and their total")
    device, threads, workspace = read_device(device, method), check_threads(threads), Workspace(output, force)
    workspace.check_output()
    original = read_float_model(source, revision, checks.boolean("ignore_own_code", ignore_own_code))
    quantizer = Quantizer(original, settings, workspace, device, threads, progress or (lambda *_: None))
    started = time.monotonic()
    grids, calibration_tokens, resumed = quantizer.run(calibration, encoding)
    return Quantized(
        path=str(workspace.output),
        method=settings.method,
        bits=sum(matrix.size * grids[matrix].bits for matrix in grids) / sum(matrix.size for matrix in grids),
        group_size=grids[original.matrices[0]].group_size,
        symmetric=settings.symmetric,
        bytes=folder_bytes(workspace.output),
        source_bytes=sum(path.stat().st_size for path in original.paths),
        calibration_tokens=calibration_tokens,
        resumed=resumed,
        seconds=time.monotonic() - started,
    )
