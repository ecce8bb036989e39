"""What `tokenloom.quantize` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quantized:
    """What `quantize` wrote."""

    path: str
    method: str
    type: str | None  # of a GGUF file
    bits: float  # averaged over the layers' weights: with their scales in GGUF, and without in a folder
    group_size: int | None  # these two are a folder's
    symmetric: bool | None
    bytes: int
    source_bytes: int
    calibration_tokens: int
    mean_kl: float | None  # from the original, if any tokens were held out of calibration
    held_out_tokens: int
    resumed: int  # matrices that an earlier run had finished
    seconds: float
