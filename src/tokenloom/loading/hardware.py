"""Holds the load options against the machine: which devices are there, and how much memory each can give."""

import shutil
import warnings

from tokenloom.backends import devices
from tokenloom.backends.devices import AUTO, INSTALL_TORCH, is_gpu
from tokenloom.errors import ArgumentError, mention
from tokenloom.inputs.sizes import format_bytes
from tokenloom.loading.options import LoadOptions
from tokenloom.system import host


def check_devices(options: LoadOptions) -> None:
    """Refuses a device that is absent, or that the back end cannot use."""
    backend, mapped = options.backend, options.device_map
    used = {options.device} if mapped is None else set(mapped.values())
    if backend == "native" and (gpus := sorted(filter(is_gpu, {*used, *options.budgets}))):
        raise ArgumentError(f"<opt:backend='native'> runs only on the CPU, not on {gpus[0]}. Leave <opt:backend> unset")
    if backend in ("torch", "transformers") and not devices.has_torch():
        raise ArgumentError(f"backend={backend!r} needs PyTorch. {INSTALL_TORCH}")
    for each in sorted(used):
        _check_present("device" if mapped is None else "device_map", each)
    for each in filter(is_gpu, options.budgets):
        _check_present("max_memory", each)
        if options.device != AUTO and each not in used:
            raise ArgumentError(
                f"<opt:max_memory> has a budget for {each}, which is not in use. Set <opt:device='auto'>"
            )


def _check_present(name: str, device: str) -> None:
    if not is_gpu(device) or int(device.removeprefix("cuda:")) < (count := devices.gpu_count()):
        return
    if not devices.has_torch():
        raise ArgumentError(f"{mention(name)} names {device}, and GPUs need PyTorch. {INSTALL_TORCH}. Or use the CPU")
    if count:
        gpus = ", ".join(f"cuda:{i} ({format_bytes(devices.free_memory(f'cuda:{i}'))} free)" for i in range(count))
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


def auto_gpus(options: LoadOptions) -> list[str]:
    """Returns the GPUs that `device="auto"` fills, in order."""
    if options.backend == "native":
        return []
    if options.budgets:
        return list(filter(is_gpu, options.budgets))
    count = devices.gpu_count()
    if not count and shutil.which("nvidia-smi"):
        warnings.warn(f"Running on the CPU, as no GPU can be reached through PyTorch. {INSTALL_TORCH}", stacklevel=6)
    return [f"cuda:{index}" for index in range(count)]


def budget(options: LoadOptions, device: str) -> int:
    """Returns the bytes that a model may take on a device."""
    free = devices.free_memory(device) if is_gpu(device) else host.available_memory()
    given = options.budgets.get(device, free)
    if given > free and is_gpu(device):
        raise ArgumentError(
            f"<opt:max_memory> gives {device} {format_bytes(given)}, but it has only {format_bytes(free)} free. "
            "Lower it, or leave it unset"
        )
    return min(given, free)
