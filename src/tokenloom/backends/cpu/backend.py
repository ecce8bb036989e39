"""Runs steps of one model on the CPU."""

import os
import warnings
from typing import Any

from tokenloom import _native, checks, host
from tokenloom.backends import Limits, Outcome, Step, Work
from tokenloom.backends.cpu import sampling
from tokenloom.backends.cpu.memory import reserve
from tokenloom.backends.cpu.packing import Rounding, beyond_limits, pack_in_memory
from tokenloom.backends.cpu.recorder import Recorder
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.errors import ArgumentError, OutOfMemoryError
from tokenloom.models.architecture import Architecture
from tokenloom.models.forward import forward
from tokenloom.units import format_bytes

STEP_TOKENS = 512
LOGIT_BYTES = 24 * 2**20  # bounds the wanted rows of a step, so memory has no prompt x vocabulary term
WORKING_BYTES = 64 * 2**20  # set aside for activations when checking that a model fits
HEAD_ROUNDING = Rounding(8)


def _should_map(weight_bytes: int, available: int) -> bool:
    """Whether the weights go in a file: by default, when they would leave too little memory for the cache."""
    asked = os.environ.get("TOKENLOOM_WEIGHTS") or "auto"
    if checks.one_of("TOKENLOOM_WEIGHTS", asked, ("auto", "file", "memory")) != "auto":
        return asked == "file"
    if available <= WORKING_BYTES or weight_bytes <= 0.9 * (available - WORKING_BYTES):
        return False
    warnings.warn(
        f"The weights take {format_bytes(weight_bytes)} and {format_bytes(available)} of memory is available, so they "
        "are read from a file, which can be much slower. `tokenloom cache` shows it",
        stacklevel=4,
    )
    return True


def _page_count(page_bytes: int, spare: int, context_length: int, cache_bytes: int | None) -> int:
    """By default: four windows or 256 MiB, whichever is more, but no more than half of the spare memory."""
    if cache_bytes is None:
        windows = 4 * -(-context_length // _native.PAGE_TOKENS) * page_bytes
        cache_bytes = max(page_bytes, min(max(windows, 256 * 2**20), spare // 2))
    elif cache_bytes < page_bytes:
        raise ArgumentError(
            f"cache_bytes is {cache_bytes}, but this model needs at least {page_bytes} for one page of "
            f"{_native.PAGE_TOKENS} tokens"
        )
    elif cache_bytes > spare:
        raise OutOfMemoryError(
            f"cache_bytes is {format_bytes(cache_bytes)}, but only {format_bytes(spare)} of memory is available "
            "beside the weights. Lower it, or leave it unset"
        )
    return min(cache_bytes // page_bytes, _native.MAX_SIZE)


class CpuBackend:
    def __init__(
        self,
        model: Architecture,
        runtime: Runtime,
        *,
        exact: bool,
        rounding: Rounding | None,
        context_length: int,
        cache_bytes: int | None,
        cache_bits: int,
        settings: object,
    ) -> None:
        """`settings` is all that the matrices depend on besides their files."""

        def rounding_of(matrix: Matrix) -> Rounding | None:
            if matrix is model.head.weight:
                return HEAD_ROUNDING if (rounding or model.typical_matrix.encoding.bits) and not exact else None
            return None if matrix is model.embedding or matrix is model.positions else rounding

        recorder = Recorder(runtime, exact, cache_bits, rounding_of)
        logits = forward(recorder, model)
        recorder.sample(logits)

        matrices = list(recorder.matrices.values())
        self.parameters = sum(matrix.source.size for matrix in matrices) + sum(len(v) for v in recorder.vectors)
        self.weight_bytes = sum(matrix.bytes for matrix in matrices) + sum(4 * len(v) for v in recorder.vectors)
        looked_up = {model.embedding, model.positions} - {model.head.weight}
        self.decode_bytes = self.weight_bytes - sum(matrix.bytes for matrix in matrices if matrix.source in looked_up)
        self.page_bytes = sum(cache.page_bytes for cache in recorder.caches)

        available = host.available_memory()
        self.mapped = _should_map(self.weight_bytes, available)
        spare = available - WORKING_BYTES - (0 if self.mapped else self.weight_bytes)
        if spare < self.page_bytes:
            way_out = "" if self.mapped else ", or use fewer bits, such as bits=4"
            raise OutOfMemoryError(
                f"This model needs {format_bytes(available - spare + self.page_bytes)} of memory, but only "
                f"{format_bytes(available)} is available. Free some{way_out}"
            )
        self.limits = Limits(
            step_tokens=STEP_TOKENS,
            step_rows=min(max(LOGIT_BYTES // (4 * model.vocab_size), 16), STEP_TOKENS),
            pages=_page_count(self.page_bytes, spare, context_length, cache_bytes),
            page_tokens=_native.PAGE_TOKENS,
        )

        free = reserve(self.limits.pages * self.page_bytes, "the cache")
        self._caches = recorder.caches
        for cache in recorder.caches:
            size = self.limits.pages * cache.page_bytes
            cache.data, free = free[:size], free[size:]
        if self.mapped:
            from tokenloom.backends.cpu.weight_files import pack_in_file

            pack_in_file(matrices, runtime, settings)
        else:
            pack_in_memory(matrices, runtime)
        try:
            self._program = recorder.link(self.limits)
        except ValueError as error:
            raise beyond_limits(error) from None
        assert logits.data is not None
        self._logits = logits.data
        self._vocab_size = model.vocab_size

    def _sequence(self, work: Work) -> dict[str, Any]:
        args = {
            "tokens": work.tokens,
            "pages": work.pages,
            "start": work.start,
            "count": work.count,
            "wanted": work.wanted,
        }
        if work.raw or not work.wanted:
            return args
        options = None
        if work.sampling and (options := work.sampling.prepared.get(self._vocab_size)) is None:
            options = work.sampling.prepared[self._vocab_size] = sampling.sampling_args(work.sampling, self._vocab_size)
        return args | sampling.answer_slots(work.wanted, options, work.top)

    def step(self, batch: Step) -> list[Outcome]:
        sequences = [self._sequence(work) for work in batch]
        self._program.run({"sequences": sequences})
        outcomes, row, row_bytes = [], 0, 4 * self._vocab_size
        for work, sequence in zip(batch, sequences, strict=True):
            if not work.wanted:
                outcomes.append(Outcome())
            elif not work.raw:
                outcomes.append(sampling.read_answers(work.wanted, sequence))
            else:
                outcomes.append(Outcome(logits=self._logits[row * row_bytes : (row + work.wanted) * row_bytes]))
            row += work.wanted
        return outcomes

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache.page(target)[:] = cache.page(source)
