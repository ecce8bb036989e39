"""Decoding steps, replayed as CUDA graphs: launching some 400 kernels from Python takes longer than running them."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tokenloom.backends import Step, Work
from tokenloom.backends.torch.batch import Batch, FixedBatch

SIZES = (1, 2, 4, 8, 16, 32, 64)
_CAPTURING = threading.Lock()
Compute: TypeAlias = Callable[[Batch, Tensor | None], Tensor]
# Records a computation, and gives what repeats it and the tensor that it then fills.
Capture: TypeAlias = Callable[[Callable[[], Tensor]], tuple[Callable[[], object], Tensor]]


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Holds off what would spoil a capture: another capture, and the collector destroying an old model's graphs."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def capture_on(device: torch.device) -> Capture | None:
    """Returns what captures graphs on a GPU. They share their memory, as each output is read before another runs."""
    if device.type != "cuda":
        return None
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    kept = []  # failed ones too: destroying a graph frees its stream's cuBLAS workspace, which the others still use

    def record(compute: Callable[[], Tensor]) -> tuple[Callable[[], object], Tensor]:
        compute()  # compiles, tunes and gives cuBLAS its workspace, none of which can be captured
        # What PyTorch makes for a first capture serves the whole process, so it must not be for inference only.
        with _undisturbed(), torch.inference_mode(False):
            kept.append(graph := torch.cuda.CUDAGraph())
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"), torch.inference_mode():
                return graph.replay, compute()

    def capture(compute: Callable[[], Tensor]) -> tuple[Callable[[], object], Tensor]:
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                return record(compute)
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    return capture


class _Graph(NamedTuple):
    rows: FixedBatch
    hidden: Tensor | None
    replay: Callable[[], object]
    out: Tensor


class Graphs:
    """A stage's CUDA graphs: one for each batch size, captured at first use."""

    def __init__(self, capture: Capture, pages_each: int, filler: Work, device: torch.device) -> None:
        self._capture = capture
        self._layout = pages_each, filler, device
        self._graphs: dict[int, _Graph] = {}

    @staticmethod
    def suits(batch: Step) -> bool:
        plain = all(work.count == work.wanted and work.adapter is None and not work.extras for work in batch)
        return plain and sum(work.count for work in batch) <= SIZES[-1]

    def run(self, compute: Compute, batch: Step, hidden: Tensor | None) -> Tensor:
        """Replays the smallest graph that holds the batch. The result is valid until the next step."""
        tokens = sum(work.count for work in batch)
        size = next(size for size in SIZES if size >= tokens)
        if graph := self._graphs.get(size):
            rows, held = graph.rows, graph.hidden
        else:
            rows = FixedBatch(size, *self._layout)
            held = None if hidden is None else hidden.new_zeros(size, hidden.shape[1])
        rows.fill(batch)
        if held is not None and hidden is not None:
            held[:tokens] = hidden
        if not graph:
            graph = self._graphs[size] = _Graph(rows, held, *self._capture(lambda: compute(rows.batch, held)))
        graph.replay()
        return graph.out[:tokens]
