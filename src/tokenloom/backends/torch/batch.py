"""A step's rows, as integer tensors on the device."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.backends import Step, Work
from tokenloom.backends.stages import PAGE_TOKENS

BLOCK_TOKENS = 64  # queries that the attention kernel takes together
_FEW_TOKENS = 8  # a sequence with no more than this, such as a draft, attends a token at a time


class SequenceRows(NamedTuple):
    """One sequence's rows, and where its pages start in `Paging.pages`."""

    row: int
    page_start: int
    work: Work


class Paging(NamedTuple):
    """Where a step lies in the full or the windowed KV cache: each token's slot, and every sequence's pages."""

    slots: Tensor
    pages: Tensor


@dataclass(frozen=True)
class Batch:
    """A step on the device. The first three fields go by token. Attention takes `singles` alone, the rest in blocks."""

    ids: Tensor
    positions: Tensor
    page_starts: Tensor
    singles: Tensor
    block_rows: Tensor
    block_counts: Tensor
    pagings: Sequence[Paging]  # the second is the windowed layers'
    wanted: Tensor | None  # all, if None
    runs: Sequence[SequenceRows]


def _token_fields(
    batch: Sequence[Work], kinds: int
) -> tuple[list["array[int]"], list["array[int]"], list[SequenceRows]]:
    """Returns the fields that go by token (ids, positions, page starts, each cache's slots), the pages and the rows."""
    ids, positions, page_starts = (array("i") for _ in range(3))
    slots, pages = ([array("i") for _ in range(kinds)] for _ in range(2))
    runs = []
    for work in batch:
        span = range(work.start, work.start + work.count)
        runs.append(SequenceRows(len(ids), len(pages[0]), work))
        ids += work.tokens[span.start : span.stop]
        positions.extend(span)
        page_starts += array("i", [len(pages[0])]) * work.count
        for kind, own in enumerate((work.pages, work.window_pages)[:kinds]):
            assert own is not None
            slots[kind].extend([own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in span])
            pages[kind] += own[: -(-span.stop // PAGE_TOKENS)]
    return [ids, positions, page_starts, *slots], pages, runs


def _kinds(work: Work) -> int:
    return 1 if work.window_pages is None else 2


def _padded(field: "array[int]") -> "array[int]":
    """Pads to 16 bytes, since Triton compiles a kernel again for each pattern of alignment among its pointers."""
    return field + array("i", [0]) * (-len(field) % 4)


def ragged(batch: Step, device: torch.device) -> Batch:
    """Uploads a step of sequences of any lengths, in one copy."""
    kinds = _kinds(batch[0])
    fields, pages, runs = _token_fields(batch, kinds)
    singles, block_rows, block_counts, wanted = (array("i") for _ in range(4))
    for row, _, work in runs:
        end = row + work.count
        wanted.extend(range(end - work.wanted, end))
        if work.count <= _FEW_TOKENS:
            singles.extend(range(row, end))
        else:
            block_rows.extend(rows := range(row, end, BLOCK_TOKENS))
            block_counts.extend(min(BLOCK_TOKENS, end - first) for first in rows)
    fields = [wanted, *fields[:3], singles, block_rows, block_counts, *fields[3:], *pages]
    padded = [_padded(field) for field in fields]
    whole = torch.frombuffer(sum(padded, array("i")), dtype=torch.int32).to(device, non_blocking=True)
    parts = whole.split([len(field) for field in padded])
    chosen, *tensors = (part[: len(field)] for part, field in zip(parts, fields, strict=True))
    pagings = list(map(Paging, tensors[6 : 6 + kinds], tensors[6 + kinds :]))
    return Batch(*tensors[:6], pagings, None if len(wanted) == len(fields[1]) else chosen, runs)  # type: ignore[call-arg]


class FixedBatch:
    """A batch of single tokens, all wanted, whose tensors stay in place so that a graph can be replayed on them."""

    def __init__(self, tokens: int, pages_each: int, filler: Work, device: torch.device) -> None:
        """Rows that are left over compute `filler`, whose pages are spare."""
        self._tokens, self._filler, kinds = tokens, filler, _kinds(filler)
        self._fields = torch.zeros(3 + kinds, -(-tokens // 4) * 4, dtype=torch.int32, device=device)
        ids, positions, page_starts, *slots = self._fields[:, :tokens]
        pagings = [Paging(each, self._fields.new_zeros(tokens * pages_each)) for each in slots]
        singles = torch.arange(tokens, dtype=torch.int32, device=device)
        self.batch = Batch(ids, positions, page_starts, singles, singles[:0], singles[:0], pagings, None, ())

    def fill(self, batch: Step) -> None:
        fillers = [self._filler] * (self._tokens - sum(work.count for work in batch))
        fields, pages, _ = _token_fields([*batch, *fillers], len(self.batch.pagings))
        targets = [self._fields.view(-1), *(paging.pages for paging in self.batch.pagings)]
        for target, used in zip(targets, [sum(map(_padded, fields), array("i")), *pages], strict=True):
            target[: len(used)].copy_(torch.frombuffer(used, dtype=torch.int32), non_blocking=True)
