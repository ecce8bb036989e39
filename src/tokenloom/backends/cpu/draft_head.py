"""Runs a drafting head beside a model that is wholly on the CPU."""

import heapq
from dataclasses import replace

from tokenloom.backends import Limits, Outcome, Step, Work
from tokenloom.backends.cpu.backend import WORKING_BYTES, CpuStage, outcomes_of, pack, rows_of, sequence_of
from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.cpu.packing import Rounding
from tokenloom.backends.cpu.recorder import LayerCache, Recorder, Rows
from tokenloom.models.draft_head import DraftHead, head_logits, run_head
from tokenloom.system.mapping import reserve


def _anchored(work: Work) -> Work:
    """Moves a row to the last position that the model has cached. A head with no cache makes a whole draft there."""
    back = work.drafted + 1
    return Work(work.tokens[back:], work.pages, work.start - back, 1, 1, window_pages=work.window_pages)


def _best_clusters(scores: Rows, chosen: int, row: int, vocab_size: int) -> bytearray:
    """Returns a shortlist of the output head's rows in the clusters that score best, rounded out to whole bytes."""
    own = scores.memory.cast("f")[row * scores.width : (row + 1) * scores.width]
    bits, size = bytearray(-(-vocab_size // 32) * 4), vocab_size // scores.width
    for cluster in heapq.nlargest(chosen, range(scores.width), key=own.__getitem__):
        first, end = cluster * size // 8, -(-(cluster + 1) * size // 8)
        bits[first:end] = b"\xff" * (end - first)
    return bits


class CpuHead:
    """A head's two programs: its layers, and then its logits and the sampler.

    If it has keys and values, they have the model's page numbers. Those at a position come from that token and the
    model's hidden state before it. So they depend on no later token, and are shared and evicted with the model's own.
    """

    def __init__(self, described: DraftHead, config: BackendConfig, model: Recorder, limits: Limits) -> None:
        if not config.exact:  # it only guesses
            bits = (config.rounding or config.model.typical_matrix).bits
            config = replace(config, rounding=Rounding(4 if bits <= 4 else 8))
        scored = described.output_of(config.model)
        layers, output = Recorder(config, model), Recorder(replace(config, model=scored), model)
        self._before = Rows(config.model.width, wanted_only=False, pinned=True)
        final = run_head(layers, described, config.model, self._before)
        self._hidden = layers.linear(final, [described.back_projection]) if described.back_projection else final
        final.pinned = self._hidden.pinned = True
        self._clusters = None
        if clusters := described.clusters:
            self._clusters = layers.linear(final, [clusters.centroids]), clusters.chosen
            self._clusters[0].pinned = True
        self._logits = head_logits(output, described, config.model, final)
        output.sample(self._logits)
        self._unloaded = [(layers, output, config)]
        self.caches = list(layers.caches.values())
        self._row_bytes = 4 * config.model.width
        self.carried = LayerCache(self._row_bytes, "recurrent")  # the hidden state that goes with each state

        # A draft may run past its job's last page, into one of these.
        self.spare_pages = range(limits.pages, limits.pages + limits.step_rows)
        self.cache_bytes = self.spare_pages.stop * sum(cache.page_bytes for cache in self.caches)
        self.cache_bytes += limits.states * self._row_bytes
        self.working_bytes = WORKING_BYTES // 2
        self.weight_bytes = layers.weight_bytes + output.weight_bytes
        self.decode_bytes = layers.weight_bytes - layers.unread_bytes
        assert scored.head
        self.head_bytes = (output if described.head else model).matrices[scored.head.weight].bytes
        if clusters:
            self.head_bytes = self.head_bytes * clusters.chosen // clusters.centroids.weight.shape[0]

    def read_weights(self, limits: Limits, mapped: bool) -> None:
        layers, output, config = self._unloaded[0]
        for cache in self.caches:
            cache.data = reserve(self.spare_pages.stop * cache.page_bytes, "the cache")
        self.carried.data = reserve(max(limits.states, 1) * self._row_bytes, "the cache")
        pack([*layers.matrices.values(), *output.matrices.values()], config, range(0), mapped)

    def link(self, limits: Limits) -> None:
        """Builds the programs, once the model's own matrices and caches have their data."""
        layers, output, _ = self._unloaded.pop()
        self._layers, self._output = (each.link(limits.most_tokens, limits.step_rows) for each in (layers, output))

    def follow(self, batch: Step, hidden: memoryview) -> None:
        """Caches keys and values for a step of the model, from all its rows of `hidden`.

        A sequence's first row needs the hidden state before the step, which is kept with each recurrent state.
        """
        before, size, at = self._before.memory, self._row_bytes, 0
        for work in batch:
            end, last = at + work.count * size, at + (work.state_after - 1) * size
            before[at : at + size] = self.carried.page(work.state_from) if work.start else bytes(size)
            before[at + size : end] = hidden[at : end - size]
            self.carried.page(work.state_to)[:] = hidden[last : last + size]
            at = end
        self._layers.run({"sequences": [rows_of(work) | {"wanted": 0} for work in batch]})

    def step(self, batch: Step) -> list[Outcome]:
        """Draws a token for each Work, which has one row and its `hidden`."""
        before = b"".join(work.hidden or b"" for work in batch)
        self._before.memory[: len(before)] = before
        self._layers.run({"sequences": [rows_of(work if self.caches else _anchored(work)) for work in batch]})
        sequences = [sequence_of(work, self._logits.width) for work in batch]
        if self._clusters:
            for row, sequence in enumerate(sequences):
                sequence["shortlist"] = _best_clusters(*self._clusters, row, self._logits.width)
        self._output.run({"sequences": sequences})
        return outcomes_of(batch, sequences, self._logits, self._hidden)


class StageWithHead(CpuStage):
    """A whole model and its drafting head, whose weights must be read first. The model's results are as without it."""

    def __init__(self, config: BackendConfig, mapped: bool, described: DraftHead, limits: Limits) -> None:
        super().__init__(config, config.model.parts, mapped, hidden="all" if described.has_cache else "wanted")
        self.head = CpuHead(described, config, self._unloaded[0][0], limits)
        self.weight_bytes += self.head.weight_bytes

    @property
    def cache_bytes(self) -> int:
        return super().cache_bytes + self.head.cache_bytes

    def load(self, limits: Limits) -> None:
        super().load(limits)
        self.head.link(limits)
        self._caches["paged"] += self.head.caches
        self._caches["recurrent"].append(self.head.carried)

    def step(self, batch: Step, hidden: memoryview | None = None) -> list[Outcome]:
        outcomes = super().step(batch, hidden)
        if self._hidden and not self._hidden.wanted_only:
            self.head.follow(batch, self._hidden.memory)
        return outcomes
