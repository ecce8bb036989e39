"""What a step's pictures and taps ask of the torch back end."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tokenloom.backends import Work
from tokenloom.backends.torch.batch import Batch
from tokenloom.backends.torch.transfer import from_bytes, to_bytes


def port(x: Tensor, index: int, batch: Batch) -> Tensor:
    """Puts the insets' rows into `x`, and copies out those that are tapped here."""
    wanted_only, row = len(x) < len(batch.ids), 0
    for work in (run.work for run in batch.runs):
        end, row = work.start + work.count, row + (work.wanted if wanted_only else work.count)
        for inset in work.extras.insets if work.extras and not wanted_only else ():
            if index < len(ports := inset.read()):
                first, last = max(inset.start, work.start), min(inset.start + inset.tokens, end)
                given = from_bytes(ports[index], torch.float32).view(inset.tokens, -1)[
                    first - inset.start : last - inset.start
                ]
                own = x[row - end + first : row - end + last]
                own.add_(given.to(x.device)) if index else own.copy_(given)
        if work.extras and work.extras.tap == index and work.extras.tapped:
            work.extras.tapped[:] = to_bytes(x[row - work.wanted : row].float())
    return x


def positions(batch: Batch) -> Tensor:
    """Returns each token's position, or its three if the step has any that lie on a grid."""
    gridded = [
        (run.row, run.work.extras.positions) for run in batch.runs if run.work.extras and run.work.extras.positions
    ]
    places = batch.positions[:, None].repeat(1, 3) if gridded else batch.positions
    for row, own in gridded:
        places[row : row + len(own) // 3] = torch.frombuffer(own, dtype=torch.int32).view(-1, 3)
    return places


def keys_ahead(work: Work) -> list[int]:
    """Returns how many later tokens each of the work's tokens sees. It is empty if none sees any."""
    blocks = work.extras.blocks if work.extras and work.extras.blocks else ()
    ahead = [0] * work.count if blocks else []
    for start, end in zip(blocks[::2], blocks[1::2], strict=True):
        for at in range(max(start, work.start), end):
            ahead[at - work.start] = end - 1 - at
    return ahead


def chunk_sizes(count: int, most: int, ahead: Sequence[int]) -> list[int]:
    """Divides a sequence's queries into runs of `most`, but never between one and a key that it sees."""
    cuts = [at for at in range(most, count, most) if not (ahead and ahead[at - 1])]
    return [end - start for start, end in pairwise([0, *cuts, count])]
