"""Runs steps through a model's own forward function."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokenloom.backends import Limits, Outcome, SlotKind, Step, Work
from tokenloom.backends.torch import sampling
from tokenloom.backends.torch.guard import TorchGuard
from tokenloom.backends.transformers import caches
from tokenloom.backends.transformers.probe import Features
from tokenloom.backends.transformers.states import CacheStore, SequenceCache

_FREE_PADDING = 64  # tokens


class TransformersBackend:
    """Keeps a transformers cache for each sequence. A step crops or rebuilds one that is ahead, behind or gone."""

    name, kernels = "transformers", "torch"

    def __init__(self, features: Features, guard: TorchGuard, limits: Limits, states: CacheStore) -> None:
        self.features, self._guard, self.limits, self.states = features, guard, limits, states
        self.device, model = guard.name, features.runner.model
        tables = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
        matrices = {each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)}
        self.weight_bytes = sum(each.nbytes for each in model.parameters())
        self.decode_bytes = self.weight_bytes - sum(table.nbytes for table in tables - matrices)  # only looked up
        self.cache_bytes = limits.pages * limits.page_tokens * features.token_bytes + states.most * features.fixed_bytes

    def step(self, batch: Step) -> list[Outcome]:
        return self._guard.run(
            lambda: self._step(batch),
            lambda: f"in a step of {sum(work.count for work in batch)} tokens",
            "Shorten the prompt, or lower <opt:cache_bytes> to leave more room",
        )

    def release(self, kind: SlotKind, slots: range) -> None:
        pass

    def copy_page(self, source: int, target: int) -> None:
        raise AssertionError("pages are only counted here, and never shared")

    def _step(self, batch: Step) -> list[Outcome]:
        rows: dict[int, Tensor] = {}
        for group in self._groups(batch):
            if len(group) > 1:
                rows |= zip((work.pages[0] for work in group), self._together(group)[:, None], strict=True)
        logits = [rows[work.pages[0]] if work.pages[0] in rows else self._alone(work) for work in batch]
        return sampling.answer(torch.cat(logits), batch)

    def _groups(self, batch: Step) -> Iterator[list[Work]]:
        """Groups by length the decoding sequences that can share a call, so that padding adds at most a half."""
        if not self.features.batches:
            return
        held = self.states.held
        ready = [w for w in batch if w.count == w.wanted == 1 and w.start and w.pages[0] in held]
        group: list[Work] = []
        for work in sorted((w for w in ready if len(held[w.pages[0]].tokens) >= w.start), key=lambda w: w.start):
            if group and work.start > 1.5 * group[0].start + _FREE_PADDING:
                yield group
                group = []
            group.append(work)
        yield group

    def _take(self, work: Work) -> tuple[int, Any]:
        """Takes a sequence's cache out of the store, and returns how many tokens it holds, and the cache."""
        if not (state := self.states.held.pop(work.pages[0], None)):
            return 0, None
        done = min(len(state.tokens), work.start)
        if self.features.plain and done:
            return done, caches.cropped(state.cache, done)
        return (done, state.cache) if done == len(state.tokens) else (0, None)

    def _keep(self, work: Work, cache: Any) -> None:
        if cache is not None:
            self.states.held[work.pages[0]] = SequenceCache(work.tokens[: work.start + work.count], cache)

    def _together(self, group: list[Work]) -> Tensor:
        tokens, starts = [work.tokens[work.start] for work in group], [work.start for work in group]
        logits, own = self.features.runner.run_together(tokens, starts, [self._take(work)[1] for work in group])
        for work, cache in zip(group, own, strict=True):
            self._keep(work, cache)
        return logits

    def _alone(self, work: Work) -> Tensor:
        runner, end = self.features.runner, work.start + work.count
        rows = [torch.empty(0, runner.vocab_size, dtype=torch.float32, device=runner.device)]
        if not (work.wanted or self.features.chunks):  # it waits, to read as much as it can in its first call
            return rows[0]
        done, cache = self._take(work)
        while done < end:
            stop = min(done + self.limits.step_tokens, end) if self.features.chunks else done + 1 if done else end
            wanted = max(stop - max(done, end - work.wanted), 0)
            logits, cache = runner.run(work.tokens[done:stop], done, cache, wanted)
            rows.append(logits)
            done = stop
        self._keep(work, cache)
        return torch.cat(rows)
