"""`tokenloom.quantize`."""

from collections.abc import Callable
from typing import NoReturn

from tokenloom.inputs import checks
from tokenloom.inputs.text_files import check_encoding
from tokenloom.loading.options import check_threads
from tokenloom.loading.sources import Source
from tokenloom.quantizer.result import Quantized


def quantize(
    source: Source,
    output: Source,
    *,
    type: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    method: str = "gptq",
    act_order: bool | None = None,
    target_bits: float | None = None,
    effort: int | None = None,
    adapter: Source | None = None,
    calibration: Source | None = None,
    encoding: str | None = None,
    samples: int | None = None,
    own_samples: int | None = None,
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
    """Writes a model as a GGUF file if `output` ends in .gguf, or else as a GPTQ folder. See docs/quantize.md."""
    arguments = dict(locals())
    from tokenloom.quantizer.original import read_float_model
    from tokenloom.quantizer.run import Quantizer
    from tokenloom.quantizer.settings import read_device, read_settings
    from tokenloom.quantizer.workspace import Workspace

    checks.known_names(unknown, quantize.__kwdefaults__ or {})
    settings = read_settings(arguments)
    check_encoding(encoding)
    if progress is not None and not callable(progress):
        checks.refuse("progress", progress, "a function of a task's name, the steps done and their total")
    device, threads, workspace = read_device(device, method), check_threads(threads), Workspace(output, force)
    workspace.check_output()
    stock = checks.boolean("ignore_own_code", ignore_own_code)
    original = read_float_model(source, revision, stock, adapter, settings.as_gguf)
    quantizer = Quantizer(original, settings, workspace, device, threads, progress or (lambda *_: None))
    return quantizer.run(calibration, encoding)
