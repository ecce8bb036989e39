"""The quantiser's options, checked before anything is read or downloaded."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom import _native
from tokenloom.backends.devices import AUTO, CPU, INSTALL_TORCH, has_torch, is_installed
from tokenloom.checkpoint.gguf_file import gguf_parts
from tokenloom.checkpoint.matrix import WHOLE_ROW
from tokenloom.errors import ArgumentError, mention
from tokenloom.inputs import checks
from tokenloom.loading import placement
from tokenloom.loading.options import LoadOptions, check_group_size
from tokenloom.quantizer.gguf.mixes import ALIASES, MIXES, USUAL_MIX
from tokenloom.quantizer.grids import BITS, Grid
from tokenloom.quantizer.workspace import names_gguf

_GROUP_SIZES = (128, 64, 32)
_SAMPLES, _SAMPLE_LENGTH = 48, 512
_GROUP_BOUNDS = WHOLE_ROW, _native.MAX_SIZE
_MAX_SAMPLES = 2**16
_ONLY_GPTQ = ("act_order", "target_bits", "calibration", "samples", "own_samples", "sample_length", "seed", "effort")
_ONLY_FOLDERS = ("bits", "group_size")
_MAX_EFFORT = 8
_STATED_TYPE = re.compile(r"(?<![A-Z0-9])([IT]?Q\d([-_]?(K|NL|X+[SL]|[014SML]))*|(B|MX|NV)?FP?(4|8|16|32))(?![A-Z0-9])")


@dataclass(frozen=True)
class QuantizeConfig:
    """The options that shape the result. With `target_bits`, `bits` is the widest whole width within it."""

    method: str
    bits: int
    target_bits: float | None
    group_size: int | None
    symmetric: bool
    act_order: bool
    samples: int
    own_samples: int  # besides those from a file
    sample_length: int | None
    seed: int
    effort: int
    as_gguf: bool
    type: str | None  # GGUF's mix, unless there is a target

    def grid(self, widths: Iterable[int]) -> Grid:
        widths = set(widths)
        dividing = (size for size in _GROUP_SIZES if all(width % size == 0 for width in widths))
        return Grid(self.bits, self.group_size or next(dividing, _GROUP_SIZES[-1]), self.symmetric)

    def length(self, window: int) -> int:
        if self.sample_length is not None and self.sample_length > window:
            checks.refuse("sample_length", self.sample_length, f"at most the model's window, {window}")
        return self.sample_length or min(_SAMPLE_LENGTH, window)


def _bits(bits: object, target: float | None) -> int:
    if target is not None:
        if bits is not None:
            raise ArgumentError("<opt:bits> and <opt:target_bits> both say how wide the codes are. Give only one")
        return max(width for width in BITS if width <= target)
    if bits is None:
        return 4
    if isinstance(bits, bool | float) or bits not in BITS:
        checks.refuse("bits", bits, "2, 3, 4 or 8")
    return checks.integer("bits", bits, min(BITS), max(BITS))


def _squeezed(name: str) -> str:
    return re.sub("[-_]", "", name)


def _mix(given: object, name: str) -> str | None:
    """Returns the mix that `type` names, or else the output's name, which must not name another. "q4" fits several."""
    spellings = {_squeezed(each): ALIASES.get(each, each) for each in (*MIXES, *ALIASES)}
    stated = {spellings.get(_squeezed(found[0]), found[0]) for found in _STATED_TYPE.finditer(name.upper())}
    if given is not None:
        upper = checks.text("type", given).upper()
        mix = checks.one_of("type", ALIASES.get(upper, upper), tuple(MIXES))
    elif not stated:
        return None
    else:
        mix = usable[0] if len(usable := sorted(stated & MIXES.keys())) == 1 else USUAL_MIX
    if stated and not stated & {mix, mix.removeprefix("I")[:2]}:
        says = f"The name {name} says {' and '.join(sorted(stated))}"
        if given is None:
            raise ArgumentError(f"{says}. Name the file after one of {', '.join(MIXES)}")
        raise ArgumentError(f"{says}, and <opt:type> is {mix}. Change one of them")
    return mix


def _gguf_type(given: Mapping[str, Any], name: str) -> str | None:
    """Checks that the output's name agrees with the options."""
    if misfits := [each for each in _ONLY_FOLDERS if each in given] + ["symmetric"] * (not given["symmetric"]):
        raise ArgumentError(
            f"{mention(misfits[0])} is for GPTQ folders, and {name} is a GGUF file. Give <opt:type> instead"
        )
    if gguf_parts(name) != [name]:
        raise ArgumentError(f"{name} is the name of one part of a split model. Name a whole file")
    if not (has_torch() and is_installed("gguf")):
        raise ArgumentError(f"Writing GGUF needs PyTorch and the gguf package. {INSTALL_TORCH}")
    mix = _mix(given.get("type"), name)
    if mix and "target_bits" in given:
        by = "<opt:type>" if "type" in given else f"the name {name}"
        raise ArgumentError(f"<opt:target_bits> chooses the types, and {by} says {mix}. Give only one")
    return mix or (None if "target_bits" in given else USUAL_MIX)


def read_settings(options: Mapping[str, Any]) -> QuantizeConfig:
    """Checks the arguments of `quantize` that shape its result, and fills in those that are None."""
    given = {name: value for name, value in options.items() if value is not None}
    method = checks.one_of("method", options["method"], ("gptq", "nearest"))
    if method == "nearest" and (idle := [name for name in _ONLY_GPTQ if name in given]):
        raise ArgumentError(
            f"{mention(idle[0])} is for <opt:method='gptq'>: nearest rounding does not calibrate. Leave it unset"
        )
    name, as_gguf = checks.path("output", options["output"]).name, names_gguf(options["output"])
    if "type" in given and not as_gguf:
        raise ArgumentError(f"<opt:type> is for GGUF files, and {name} would be a GPTQ folder. End its name in .gguf")
    symmetric = checks.boolean("symmetric", options["symmetric"])
    mix = _gguf_type(given, name) if as_gguf else None
    if method == "gptq" and not has_torch():
        raise ArgumentError(f"GPTQ needs PyTorch. {INSTALL_TORCH}. Or use <opt:method='nearest'>")
    target, length, size = given.get("target_bits"), given.get("sample_length"), given.get("group_size")
    if target is not None:
        target = checks.number("target_bits", target, min(BITS), 8.5 if as_gguf else max(BITS))
    if "own_samples" in given and "calibration" not in given:
        raise ArgumentError("<opt:own_samples> adds to <opt:calibration>. Without a file, set <opt:samples>")
    samples = checks.integer("samples", given.get("samples", _SAMPLES), 1, _MAX_SAMPLES)
    return QuantizeConfig(
        method=method,
        bits=_bits(given.get("bits"), target),
        target_bits=target,
        group_size=None if size is None else check_group_size(checks.integer("group_size", size, *_GROUP_BOUNDS)),
        symmetric=symmetric,
        act_order=checks.boolean("act_order", given.get("act_order", method == "gptq")),
        samples=samples,
        own_samples=checks.integer("own_samples", given.get("own_samples", samples // 4), 0, _MAX_SAMPLES),
        sample_length=None if length is None else checks.integer("sample_length", length, 2),
        seed=checks.integer("seed", given.get("seed", 0), 0, 2**64 - 1),
        effort=checks.integer("effort", given.get("effort", 0), 0, _MAX_EFFORT),
        as_gguf=as_gguf,
        type=mix,
    )


def read_device(device: str, method: str) -> str:
    if method == "nearest":
        if str(device) not in (CPU, AUTO):
            checks.refuse("device", device, "'cpu' with <opt:method='nearest'>")
        return CPU
    options = LoadOptions("", device=device)
    placement.check_devices(options)
    return next(iter(placement.auto_gpus(options)), CPU) if options.device == AUTO else options.device
