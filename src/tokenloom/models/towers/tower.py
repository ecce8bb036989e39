"""The description of a vision tower, and its forward pass."""

from dataclasses import dataclass, field
from typing import Protocol

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Dense, Layer, Norm
from tokenloom.models.forward import StepOps, X, run_layer
from tokenloom.models.pooling import through

Steps = tuple[Dense | Norm, ...]


@dataclass(frozen=True)
class Tower:
    """Takes a tile's square patches to rows of the text model's width. `merge` by `merge` patches make one token.

    `positions` is a square grid of rows that is stretched over the patches, or else a table for the columns and one for
    the rows. A token's patches are put side by side, unless it `averages` them.
    """

    patch: int  # pixels along a side
    embedding: Steps
    positions: tuple[Matrix, ...]
    layers: tuple[Layer, ...]
    merge: int
    projector: Steps
    after_positions: Steps = ()
    final: Steps = ()
    averages: bool = False
    channels_last: bool = False  # in a patch's row
    # Qwen's DeepStack: the outputs of these layers have projectors too, and are added after the first text layers.
    deep: dict[int, Steps] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.positions[0].shape[1]


class TowerOps(StepOps[X], Protocol[X]):
    def merged(self, x: X, run: int, averages: bool) -> X:
        """Makes a wanted row of each run of rows."""


def run_tower(ops: TowerOps[X], tower: Tower, patches: X, positions: X) -> list[X]:
    """Returns the rows for each of the text model's first ports. The patches of a token come one after another."""

    def projected(x: X, steps: Steps) -> X:
        return through(ops, steps, ops.merged(x, tower.merge**2, tower.averages))

    x, deep = (
        through(ops, tower.after_positions, ops.combine(through(ops, tower.embedding, patches), plus=positions)),
        [],
    )
    for index, layer in enumerate(tower.layers):
        x = run_layer(ops, layer, x)
        if index in tower.deep:
            deep.append(projected(x, tower.deep[index]))
    return [projected(through(ops, tower.final, x), tower.projector), *deep]
