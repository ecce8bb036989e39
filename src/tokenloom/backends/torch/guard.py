"""What surrounds every call into PyTorch: its settings, forks, and running out of memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from tokenloom.errors import GenerationError, OutOfMemoryError
from tokenloom.inputs.sizes import format_bytes

T = TypeVar("T")


def is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out. The CPU's allocator, cuBLAS and Triton's loader each say so in a plain RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextlib.contextmanager
def _on_gpu(device: torch.device) -> Iterator[None]:
    """Selects a GPU, and turns off cuDNN's attention, which would build a plan for each new length."""
    cudnn = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        with torch.cuda.device(device):
            yield
    finally:
        if cudnn:  # else it may be off only for another thread's call
            torch.backends.cuda.enable_cudnn_sdp(True)


class TorchGuard:
    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.device = torch.device(name)
        self._threads = threads
        self._process = os.getpid()

    def run(self, call: Callable[[], T], doing: Callable[[], str], advice: str) -> T:
        """Runs `call`, then restores PyTorch's settings. `doing` and `advice` complete the error if memory runs out."""
        if os.getpid() != self._process:  # neither CUDA nor OpenMP survives a fork, and the second hangs
            raise GenerationError(
                "A model that runs in PyTorch cannot be used after a fork. Start workers with 'spawn'"
            )
        on_gpu, threads = self.device.type == "cuda", torch.get_num_threads()
        try:
            if threads != self._threads:
                torch.set_num_threads(self._threads)
            with torch.inference_mode(), _on_gpu(self.device) if on_gpu else contextlib.nullcontext():
                return call()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        finally:
            if threads != self._threads:
                torch.set_num_threads(threads)
        # Raised out here, so that no traceback keeps the failed call's tensors alive.
        raise OutOfMemoryError(f"{self.name} ran out of memory {doing()}.{self._memory_state()} {advice}")

    def _memory_state(self) -> str:
        if self.device.type != "cuda":
            return ""
        torch.cuda.empty_cache()
        free, total = map(format_bytes, torch.cuda.mem_get_info(self.device))
        held = format_bytes(torch.cuda.memory_allocated(self.device))
        return f" It has {free} free of {total}, and this process holds {held}."
