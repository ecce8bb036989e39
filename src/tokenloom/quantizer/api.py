"""`tokenloom.quantize`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from tokenloom.inputs import checks
from tokenloom.inputs.text_files import check_encoding
from tokenloom.loading.options import check_threads
from tokenloom.loading.sources import Source

Progress: TypeAlias = Callable[[str, int, int], None]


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
    progress: Progress | None = None,
    **unknown: NoReturn,
) -> Quantized:
    """Writes a model as a GPTQ folder, at 4 bits unless told otherwise. docs/quantize.md describes the options."""
    from tokenloom.quantizer.original import read_original
    from tokenloom.quantizer.run import Run
    from tokenloom.quantizer.settings import read_device, read_settings
    from tokenloom.quantizer.workspace import Workspace

    checks.known_names(unknown, quantize.__kwdefaults__ or {})
    settings = read_settings(
        method=method,
        bits=bits,
        target_bits=target_bits,
        group_size=group_size,
        symmetric=symmetric,
        act_order=act_order,
        calibration=calibration,
        samples=samples,
        sample_length=sample_length,
        seed=seed,
    )
    check_encoding(encoding)
    if progress is not None and not callable(progress):
        checks.refuse("progress", progress, "a function of a task's name, the steps done and their total")
    device, threads, workspace = read_device(device, method), check_threads(threads), Workspace(output, force)
    workspace.check_output()
    original = read_original(source, revision, checks.boolean("ignore_own_code", ignore_own_code))
    return Run(original, settings, workspace, device, threads, progress or (lambda *_: None))(calibration, encoding)
