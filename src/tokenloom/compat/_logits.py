"""Forward passes for callers who run their own decoding loop."""

from collections.abc import Sequence
from typing import Any

from tokenloom.model import Model, pipeline_of


def last_logits(model: Model, rows: Sequence[Sequence[int]], count: int) -> Any:
    """[rows, count, vocabulary], for the last `count` positions of equally long rows."""
    import numpy as np

    pipeline = pipeline_of(model)
    jobs = [pipeline.prepare_logits(list(row), len(row) - count) for row in rows]
    pipeline.run(jobs)
    return np.stack([job.logits for job in jobs])
