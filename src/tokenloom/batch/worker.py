"""The actor that runs a job's rows on a Ray cluster."""

import pickle
import warnings
from collections.abc import Mapping
from typing import Any

from tokenloom.batch.identity import Identity, differing, model_digests, release
from tokenloom.batch.runner import RowRunner, RunnerConfig
from tokenloom.errors import ArgumentError, CheckpointError, TokenloomError


class Worker:
    """Takes pickled lists of rows. For each it returns, also pickled, their results or the reason to stop."""

    def __init__(self, config: RunnerConfig, identity: Identity) -> None:
        self._runner: RowRunner | Exception
        try:
            with warnings.catch_warnings(record=True) as caught:
                _check_same(config, identity)
                self._runner = RowRunner(config)
        except (TokenloomError, MemoryError) as error:  # raised from here, it would arrive as a dead actor's traceback
            self._runner = error
        self._notices = [getattr(each.message, "marked", str(each.message)) for each in caught]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[bytes]]:
        return {"outcome": [pickle.dumps((self._run(rows), self._notices)) for rows in batch["rows"]]}

    def _run(self, rows: bytes) -> object:
        if isinstance(self._runner, Exception):
            return self._runner
        try:
            return [result for ready in self._runner.run(pickle.loads(rows)) for result in ready]
        except (TokenloomError, MemoryError) as error:
            return error


def _check_same(config: RunnerConfig, identity: Identity) -> None:
    if release() != identity.release:
        raise ArgumentError(f"it has Tokenloom {release()}, and this machine has {identity.release}. Install the same")
    if names := differing(model_digests(config.model, config.loading), identity.model):
        raise CheckpointError(f"{config.model} differs from this machine's copy in its {', '.join(names)}")
