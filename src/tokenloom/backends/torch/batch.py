"""A step's rows, as integer tensors on the device."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.backends import Step, Work
from tokenloom.backends.memory import PAGE_TOKENS

BLOCK_TOKENS = 64  # queries that the attention kernel takes together
_FEW_TOKENS = 8  # a sequence with no more than this, such as a draft, attends a token at a time


@dataclass(frozen=True)
class Run:
    """One sequence's rows, and where its pages start in `Batch.pages`."""

    row: int
    start: int
    count: int
    page_start: int


@dataclass(frozen=True)
class Batch:
    """The first four have an entry for each token. Attention takes `singles` alone, and the rest in blocks."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # of the cache
    page_starts: Tensor
    singles: Tensor
    block_rows: Tensor
    block_counts: Tensor
    pages: Tensor
    wanted: Tensor | None  # all, if None
    runs: Sequence[Run]


def _token_fields(batch: Sequence[Work]) -> tuple[list["array[int]"], "array[int]", list[Run]]:
    ids, positions, slots, page_starts, pages = (array("i") for _ in range(5))
    runs = []
    for work in batch:
        span = range(work.start, work.start + work.count)
        runs.append(Run(len(ids), work.start, work.count, len(pages)))
        ids += work.tokens[span.start : span.stop]
        positions.extend(span)
        slots.extend([work.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in span])
        page_starts += array("i", [len(pages)]) * work.count
        pages += work.pages[: -(-span.stop // PAGE_TOKENS)]
    return [ids, positions, slots, page_starts], pages, runs


def _padded(field: "array[int]") -> "array[int]":
    """To 16 bytes: Triton compiles a kernel again for each pattern of alignment among its pointers."""
    return field + array("i", [0]) * (-len(field) % 4)


def ragged(batch: Step, device: torch.device) -> Batch:
    """In one copy to the device."""
    fields, pages, runs = _token_fields(batch)
    singles, block_rows, block_counts, wanted = (array("i") for _ in range(4))
    for work, run in zip(batch, runs, strict=True):
        end = run.row + run.count
        wanted.extend(range(end - work.wanted, end))
        if run.count <= _FEW_TOKENS:
            singles.extend(range(run.row, end))
        else:
            block_rows.extend(rows := range(run.row, end, BLOCK_TOKENS))
            block_counts.extend(min(BLOCK_TOKENS, end - row) for row in rows)
    fields += [singles, block_rows, block_counts, pages, wanted]
    padded = [_padded(field) for field in fields]
    whole = torch.frombuffer(sum(padded, array("i")), dtype=torch.int32).to(device, non_blocking=True)
    parts = whole.split([len(field) for field in padded])
    *tensors, chosen = (part[: len(field)] for part, field in zip(parts, fields, strict=True))
    return Batch(*tensors, None if len(wanted) == len(fields[0]) else chosen, runs)  # type: ignore[call-arg]


class FixedBatch:
    """A batch of single tokens, all wanted, whose tensors stay in place so that a graph can be replayed on them."""

    def __init__(self, tokens: int, pages_each: int, spare_page: int, device: torch.device) -> None:
        stride = -(-tokens // 4) * 4
        self._tokens = tokens
        self._filler = Work(array("i", [0]), array("i", [spare_page]), 0, 1, 1)
        self._whole = torch.zeros(4 * stride + tokens * pages_each, dtype=torch.int32, device=device)
        ids, positions, slots, page_starts = self._whole[: 4 * stride].view(4, stride)[:, :tokens]
        singles, pages = torch.arange(tokens, dtype=torch.int32, device=device), self._whole[4 * stride :]
        self.batch = Batch(ids, positions, slots, page_starts, singles, singles[:0], singles[:0], pages, None, ())

    def fill(self, batch: Step) -> None:
        """Rows that are left over compute a token into the spare page."""
        fillers = [self._filler] * (self._tokens - sum(work.count for work in batch))
        fields, pages, _ = _token_fields([*batch, *fillers])
        used = torch.frombuffer(sum(map(_padded, fields), array("i")) + pages, dtype=torch.int32)
        self._whole[: len(used)].copy_(used, non_blocking=True)
