"""What a process needs in order to run a job's rows, and the actor that does so on a cluster."""

import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tokenloom.batch.identity import Identity, differing, model_digests, release
from tokenloom.batch.runner import Runner
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.errors import ArgumentError, CheckpointError, TokenloomError
from tokenloom.loading.loader import load
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of


@dataclass(frozen=True)
class Recipe:
    model: Source
    loading: Mapping[str, Any]
    options: Mapping[str, Any]
    chat: bool
    now: datetime | None = None
    interactive: bool = False
    fail_broken_off: bool = True

    def runner(self) -> Runner:
        pipeline = pipeline_of(load(self.model, **self.loading))
        if self.chat and not pipeline.info.has_chat_template:
            raise ArgumentError("This model has no chat template, so prompts cannot be sent to it as a chat")
        pipeline.fix_clock(self.now)
        # Most rows' prompts are never seen again, and keeping them would make memory grow with the job.
        pipeline.engine.set_policy(SchedulingPolicy(evict_early=self.loading.get("cache_bytes") is None))
        return Runner(pipeline, self.options, self.interactive, self.fail_broken_off)


class Worker:
    """A batch is one pickled list of rows. What it returns, also pickled, is their results or the reason to stop."""

    def __init__(self, recipe: Recipe, identity: Identity) -> None:
        self._runner: Runner | Exception
        try:
            with warnings.catch_warnings(record=True) as caught:
                _check_same(recipe, identity)
                self._runner = recipe.runner()
        except (TokenloomError, MemoryError) as error:  # raised from here, it would arrive as a dead actor's traceback
            self._runner = error
        self._notices = [str(each.message) for each in caught]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[bytes]]:
        return {"outcome": [pickle.dumps((self._run(rows), self._notices)) for rows in batch["rows"]]}

    def _run(self, rows: bytes) -> object:
        if isinstance(self._runner, Exception):
            return self._runner
        try:
            return [result for ready in self._runner.run(pickle.loads(rows)) for result in ready]
        except (TokenloomError, MemoryError) as error:
            return error


def _check_same(recipe: Recipe, identity: Identity) -> None:
    if release() != identity.release:
        raise ArgumentError(f"it has Tokenloom {release()}, and this machine has {identity.release}. Install the same")
    if names := differing(model_digests(recipe.model, recipe.loading), identity.model):
        raise CheckpointError(f"{recipe.model} differs from this machine's copy in its {', '.join(names)}")
