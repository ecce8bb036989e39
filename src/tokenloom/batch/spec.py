"""What a job is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.batch.rows import Reading


@dataclass(frozen=True)
class Job:
    model: str
    loading: Mapping[str, Any]
    options: Mapping[str, Any]
    input: str
    format: str | None
    reading: Reading
    output: str
    force: bool = False
    ray: str | None = None
    workers: int | None = None
    interactive: bool = True  # sampling has the defaults of `tokenloom generate`
    fail_broken_off: bool = True  # a constrained reply that a limit cuts is a failed row
