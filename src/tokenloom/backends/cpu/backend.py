"""Runs steps of a model, or of some of its parts, on the CPU."""

from operator import itemgetter
from typing import Any, Literal

from tokenloom.backends import Limits, Outcome, SlotKind, Step, Work
from tokenloom.backends.cpu import sampling
from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.cpu.packing import PackedMatrix, beyond_limits, pack_in_memory
from tokenloom.backends.cpu.recorder import Recorder, Rows
from tokenloom.backends.devices import CPU
from tokenloom.backends.stages import Stage, step_rows
from tokenloom.models.forward import final_hidden, forward, logits_of
from tokenloom.models.pooling import pooled
from tokenloom.system.mapping import give_back, reserve

STEP_TOKENS = 512
WORKING_BYTES = 64 * 2**20  # set aside for activations when checking that a model fits
_PLAIN_EXTRAS = ("blocks", "positions", "second_segment", "pooled_from", "tap", "tapped")


def rows_of(work: Work) -> dict[str, Any]:
    args = {"tokens": work.tokens, "pages": work.pages, "start": work.start, "count": work.count, "wanted": work.wanted}
    if work.window_pages is not None:
        args["window_pages"] = work.window_pages
    if work.adapter is not None:
        args["adapter"] = work.adapter
    if work.state_after:
        args |= {"state_from": work.state_from, "state_to": work.state_to, "state_after": work.state_after}
    return args


def _with_extras(args: dict[str, Any], work: Work) -> dict[str, Any]:
    if extras := work.extras:
        args |= {name: getattr(extras, name) for name in _PLAIN_EXTRAS}
        args["insets"] = [
            {"port": port, "start": inset.start, "count": inset.tokens, "rows": rows}
            for inset in extras.insets
            for port, rows in enumerate(inset.read())
        ] or None
    return args


def sequence_of(work: Work, vocab_size: int) -> dict[str, Any]:
    args = rows_of(work)
    args["shortlist"] = work.shortlist
    return args if work.raw or not work.wanted else args | sampling.request(work, vocab_size)


def outcomes_of(batch: Step, sequences: list[dict[str, Any]], logits: Rows, hidden: Rows | None) -> list[Outcome]:
    outcomes, row, hidden_row, row_bytes = [], 0, 0, 4 * logits.width
    for work, sequence in zip(batch, sequences, strict=True):
        if not work.wanted:
            outcome = Outcome()
        elif not work.raw:
            outcome = sampling.read_answers(work.wanted, sequence)
        else:
            outcome = Outcome(logits=logits.memory[row * row_bytes : (row + work.wanted) * row_bytes])
        if hidden:
            hidden_row, size = hidden_row + (work.wanted if hidden.wanted_only else work.count), 4 * hidden.width
            outcome.hidden = bytes(hidden.memory[(hidden_row - work.wanted) * size : hidden_row * size])
        outcomes.append(outcome)
        row += work.wanted
    return outcomes


def pack(matrices: list[PackedMatrix], config: BackendConfig, parts: range, mapped: bool) -> None:
    if mapped:
        from tokenloom.backends.cpu.weight_files import pack_in_file

        pack_in_file(matrices, config.runtime, parts, config.settings)
    else:
        pack_in_memory(matrices, config.runtime)


class CpuStage(Stage):
    """With `hidden`, a whole model also keeps the final hidden states of those rows, and gives out the wanted ones."""

    name, device = "native", CPU

    def __init__(
        self, config: BackendConfig, parts: range, mapped: bool, hidden: Literal["all", "wanted"] | None = None
    ) -> None:
        model = config.model
        recorder = Recorder(config)
        self._input = Rows(model.residual_width, parts[0] == model.parts[-1], pinned=True) if parts[0] else None
        self._hidden = kept = final_hidden(recorder, model, hidden == "wanted") if hidden else None
        if kept:
            kept.pinned = True
            self._output = logits_of(recorder, model, kept if kept.wanted_only else recorder.wanted(kept))
        else:
            self._output = pooled(recorder, model) if model.pooler else forward(recorder, model, parts, self._input)
        self._pools = model.pooler is not None
        if model.head and parts[-1] == model.parts[-1]:
            recorder.sample(self._output)
        self._ngrams = (recorder.ngram_rows, model.ngrams, config.runtime) if recorder.ngram_rows else None
        self._unloaded = [(recorder, config, parts)]
        self._caches = {
            kind: [cache for cache in recorder.caches.values() if cache.kind == kind]
            for kind in ("paged", "windowed", "recurrent")
        }

        matrices = recorder.matrices.values()
        looked_up = {*model.tables} - {model.head.weight if model.head and parts[-1] == model.parts[-1] else None}
        self.mapped = mapped
        self.kernels = config.runtime.isa
        self.weight_bytes = recorder.weight_bytes
        self.decode_bytes = self.weight_bytes - sum(matrix.bytes for matrix in matrices if matrix.source in looked_up)
        self.decode_bytes -= recorder.unread_bytes
        self.working_bytes = WORKING_BYTES + 3 * 4 * STEP_TOKENS * recorder.latent_width  # in, prepared and out
        self.page_bytes, self.window_page_bytes, self.state_bytes = (
            sum(cache.page_bytes for cache in caches) for caches in self._caches.values()
        )
        self.window = max((cache.window for cache in recorder.caches.values()), default=0)
        self.step_tokens = STEP_TOKENS
        self.step_rows = step_rows(self._output.width if model.pooler else model.vocab_size, STEP_TOKENS)

    def load(self, limits: Limits) -> None:
        recorder, config, parts = self._unloaded.pop()  # they hold the checkpoint's files open
        self.limits = limits
        for count, caches in zip(
            (limits.pages, limits.window_pages, limits.states), self._caches.values(), strict=True
        ):
            free = reserve(max(1, count * sum(cache.page_bytes for cache in caches)), "the cache")
            for cache in caches:
                cache.data, free = free[: count * cache.page_bytes], free[count * cache.page_bytes :]
        pack(list(recorder.matrices.values()), config, parts, self.mapped)
        try:
            self._program = recorder.link(limits.most_tokens, limits.most_tokens if self._pools else limits.step_rows)
        except ValueError as error:
            raise beyond_limits(error) from None

    def _run(self, sequences: list[dict[str, Any]], hidden: memoryview | None) -> None:
        if hidden is not None:
            assert self._input is not None
            self._input.memory[: len(hidden)] = hidden
        if self._ngrams:
            from tokenloom.backends.cpu.decoding import ngram_embeddings  # it needs NumPy

            rows, table, runtime = self._ngrams
            assert table
            found = ngram_embeddings(table, map(itemgetter("tokens", "start", "count"), sequences), runtime)
            rows.memory[: found.nbytes] = found.data.cast("B")
        self._program.run({"sequences": sequences})

    def advance(self, batch: Step, hidden: memoryview | None) -> memoryview:
        rows = sum(work.wanted if self._output.wanted_only else work.count for work in batch)
        self._run([_with_extras(rows_of(work), work) for work in batch], hidden)
        return self._output.memory[: 4 * rows * self._output.width]

    def step(self, batch: Step, hidden: memoryview | None = None) -> list[Outcome]:
        sequences = [_with_extras(sequence_of(work, self._output.width), work) for work in batch]
        self._run(sequences, hidden)
        return outcomes_of(batch, sequences, self._output, self._hidden)

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches["paged"]:
            cache.page(target)[:] = cache.page(source)

    def copy_window_page(self, source: int, target: int) -> None:
        for cache in self._caches["windowed"]:
            cache.page(target)[:] = cache.page(source)

    def release(self, kind: SlotKind, slots: range) -> None:
        for cache in self._caches[kind]:
            give_back(cache.page(slots.start, len(slots)))

    def slot_bytes(self, kind: SlotKind) -> int:
        return sum(cache.page_bytes for cache in self._caches[kind])

    def read_slot(self, kind: SlotKind, slot: int) -> bytes:
        return b"".join([cache.page(slot) for cache in self._caches[kind]])

    def write_slot(self, kind: SlotKind, slot: int, data: memoryview) -> None:
        for cache in self._caches[kind]:
            cache.page(slot)[:], data = data[: cache.page_bytes], data[cache.page_bytes :]
