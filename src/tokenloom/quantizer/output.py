"""What the quantiser needs from a format that it writes."""

import importlib.metadata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.original import FloatModel

WRITER = f"tokenloom:{importlib.metadata.version('tokenloom')}"
Unit: TypeAlias = tuple[Matrix, ...]


class Store(Protocol):
    """The matrices that are finished, in runs of rows. One that is already there is not quantised again."""

    grids: Mapping[Matrix, Grid]

    def __contains__(self, matrix: Matrix) -> bool: ...

    def put(self, matrix: Matrix, runs: Iterable[Rounded]) -> None: ...

    def runs(self, matrix: Matrix) -> Iterator[Rounded]: ...


class Output(Protocol):
    """`grids` has each matrix of the `original` that is to be quantised. A method takes the store that it opened."""

    original: FloatModel
    grids: dict[Matrix, Grid]

    def choices(self) -> dict[Unit, list[Grid]]:
        """Lists the matrices that must share a grid, with those that they may have."""

    def open_store(self, folder: Path, grids: Mapping[Matrix, Grid]) -> Store: ...

    def disk_needed(self, store: Any) -> int:
        """Returns the bytes that a run needs. The quantised matrices are on disk twice until the output is whole."""

    def type_name(self, store: Any) -> str | None: ...

    def write(self, path: Path, store: Any, progress: StepProgress) -> None: ...
