"""The names of devices, and the GPUs that PyTorch can reach."""

import importlib.util

CPU, DISK, AUTO = "cpu", "disk", "auto"
INSTALL_TORCH = "Install Tokenloom's torch extra: pip install '.[torch]' in its folder"


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ValueError:  # it is imported, and has no spec
        return False


def has_torch() -> bool:
    return is_installed("torch")


def gpu_count() -> int:
    if not has_torch():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def free_memory(gpu: str) -> int:
    """Returns a GPU's free bytes, counting those that PyTorch holds and is not using."""
    import torch

    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
