"""The KV cache of a back end that keeps each sequence's state whole."""

from tokenloom.backends import Limits, SlotKind, States, Work
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.job import Job


class WholeStateCache(KVCache):
    """A cache whose pages only count memory. The back end says how much of a prefix it can resume."""

    def __init__(self, limits: Limits, states: States) -> None:
        super().__init__(limits)
        self._states = states
        states.clear()

    def _open_table(self, job: Job, most_reused: int) -> bool:
        if len(self.tables) == self._states.most or not super()._open_table(job, 0):
            return False
        job.computed = self._states.open(self.tables[job].pages[0], job.cache_key[:most_reused])
        self._trim()
        return True

    def _grow_table(self, job: Job, length: int, spare: int = 0) -> bool:
        grown = super()._grow_table(job, length, spare)
        self._trim()
        return grown

    def advance(self, job: Job, work: Work, count: int) -> None:
        job.computed += count

    def close(self, job: Job) -> None:
        self._states.close(self.tables[job].pages[0])
        self.pool.close(self.tables.pop(job), (), 0)
        self._trim()

    def shed(self) -> dict[SlotKind, list[int]]:
        self._states.trim(0, 0)
        return {}

    def _trim(self) -> None:
        """Frees the idle states that no longer fit beside those of the running jobs."""
        self._states.trim(self.pool.available, self._states.most - len(self.tables))
