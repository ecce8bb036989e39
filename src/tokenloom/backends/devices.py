"""Device names, and the options that say where a model goes."""

import contextlib
import importlib.util
import re
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from tokenloom.errors import ArgumentError, mention
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes, parse_bytes
from tokenloom.system import host

CPU, DISK, AUTO = "cpu", "disk", "auto"
INSTALL_TORCH = "Install Tokenloom's torch extra: pip install '.[torch]' in its folder"


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def has_torch() -> bool:
    with contextlib.suppress(ValueError):
        return importlib.util.find_spec("torch") is not None
    return False


def gpu_count() -> int:
    if not has_torch():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def free_memory(gpu: str) -> int:
    """With what PyTorch holds and is not using."""
    import torch

    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def device_name(name: str, value: object, *others: str) -> str:
    """ "cpu", "cuda:N" or one of `others`, from a string, a GPU's number or a torch.device."""
    text = str(value) if type(value) is not int or abs(value) < 1000 else ""
    if text in (CPU, *others):
        return text
    if not (match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,3})", text)):
        checks.refuse(name, value, f"{', '.join(map(repr, (CPU, *others)))}, 'cuda' or 'cuda:N'")
    return f"cuda:{int(match[1] or 0)}"


def _check_present(name: str, device: str) -> None:
    if not is_gpu(device) or int(device.removeprefix("cuda:")) < (count := gpu_count()):
        return
    if not has_torch():
        raise ArgumentError(f"{mention(name)} names {device}, and GPUs need PyTorch. {INSTALL_TORCH}. Or use the CPU")
    if count:
        gpus = ", ".join(f"cuda:{i} ({format_bytes(free_memory(f'cuda:{i}'))} free)" for i in range(count))
        raise ArgumentError(
            f"{mention(name)} names {device}, but the GPUs are {gpus}. Choose one of those, or <opt:device='auto'>"
        )
    import torch

    why = (
        "PyTorch finds no GPU. Check the driver and CUDA_VISIBLE_DEVICES"
        if torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        else f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build"
    )
    raise ArgumentError(f"{mention(name)} names {device}, but {why}, or use <opt:device='cpu'> or 'auto'")


@dataclass(frozen=True)
class Where:
    """`device_map` has checked devices, and keys that only a model can check. `budgets` are bytes, by device."""

    backend: str | None = None
    device: str = CPU
    device_map: Mapping[object, str] | None = None
    budgets: Mapping[str, int] | None = None

    def gpus(self) -> list[str]:
        """Those that `device="auto"` fills, in order."""
        if self.backend == "native":
            return []
        if self.budgets is not None:
            return [device for device in self.budgets if is_gpu(device)]
        count = gpu_count()
        if not count and shutil.which("nvidia-smi"):
            warnings.warn(
                f"Running on the CPU, as no GPU can be reached through PyTorch. {INSTALL_TORCH}", stacklevel=5
            )
        return [f"cuda:{index}" for index in range(count)]

    def budget(self, device: str) -> int:
        """The bytes that a model may take there."""
        free = free_memory(device) if is_gpu(device) else host.available_memory()
        budget = (self.budgets or {}).get(device, free)
        if budget > free and is_gpu(device):
            raise ArgumentError(
                f"<opt:max_memory> gives {device} {format_bytes(budget)}, but it has only {format_bytes(free)} free. "
                "Lower it, or leave it unset"
            )
        return min(budget, free)


def _budgets(max_memory: object) -> dict[str, int]:
    if not isinstance(max_memory, Mapping) or not max_memory:
        checks.refuse("max_memory", max_memory, "a mapping such as {'cuda:0': '6GB', 'cpu': '16GB'}")
    budgets = {}
    for key, size in max_memory.items():
        device = device_name("a key of <opt:max_memory>", key)
        if device in budgets:
            raise ArgumentError(f"<opt:max_memory> names {device} twice")
        if isinstance(size, str) and (size := parse_bytes(size)) is None:
            checks.refuse(f"max_memory[{key!r}]", max_memory[key], "a size such as '6GB' or '500MiB'")
        budgets[device] = checks.integer(f"max_memory[{key!r}]", size, 0)
    return budgets


def read_where(backend: object, device: object, device_map: object, max_memory: object) -> Where:
    """Checks all that can be checked before a model is read or downloaded."""
    chosen = None if backend is None else checks.one_of("backend", backend, ("native", "torch", "transformers"))
    name, mapped = device_name("device", device, AUTO), None
    if device_map is not None:
        if not isinstance(device_map, Mapping):
            checks.refuse(
                "device_map", device_map, "a mapping such as {'0-15': 'cuda:0', '': 'cpu'} (or set <opt:device>)"
            )
        if name != CPU:
            raise ArgumentError(
                f"<opt:device> is {name!r}, and <opt:device_map> also says where the model goes. Give only one"
            )
        mapped = {key: device_name(f"device_map[{key!r}]", value, DISK) for key, value in device_map.items()}
    budgets = None if max_memory is None else _budgets(max_memory)

    used = {name} if mapped is None else set(mapped.values())
    if chosen == "native" and (gpus := sorted(filter(is_gpu, {*used, *(budgets or ())}))):
        raise ArgumentError(f"<opt:backend='native'> runs only on the CPU, not on {gpus[0]}. Leave <opt:backend> unset")
    if chosen in ("torch", "transformers") and not has_torch():
        raise ArgumentError(f"backend={chosen!r} needs PyTorch. {INSTALL_TORCH}")
    for each in sorted(used):
        _check_present("device" if mapped is None else "device_map", each)
    for each in filter(is_gpu, budgets or ()):
        _check_present("max_memory", each)
        if name != AUTO and each not in used:
            raise ArgumentError(
                f"<opt:max_memory> has a budget for {each}, which is not in use. Set <opt:device='auto'>"
            )
    return Where(chosen, name, mapped, budgets)
