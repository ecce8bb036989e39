"""What a job is asked to do."""

from dataclasses import dataclass

from tokenloom.batch.row_parser import RowParser
from tokenloom.batch.runner import RunnerConfig


@dataclass(frozen=True)
class JobSpec:
    config: RunnerConfig
    parser: RowParser
    input: str
    output: str
    format: str | None = None
    force: bool = False
    ray: str | None = None
    workers: int | None = None
