"""Samples on the device that holds the logits. It follows native/ops/sampler.cpp, random numbers included.

Nothing waits for the device until all the work has been queued.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom.backends import Choice, Outcome, Sampling, Step, Work, all_banned, not_finite
from tokenloom.backends.history import is_penalised, tally_for
from tokenloom.backends.torch.transfer import from_bytes, to_bytes, upload

CHUNK_LOGITS = 2**22  # sampled at once
BYTES_PER_LOGIT = 64  # the most that sampling holds for each of them
_FLOAT = torch.finfo(torch.float32)
_MASS_SLACK = 1e-6
_GREEDY_BELOW = 1e-30
_GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class _Row:
    index: int  # among the step's logits
    work: Work
    position: int  # of the token to choose


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _mix(x: Any) -> Any:
    """SplitMix64's finaliser, on signed integers or tensors of them."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = x ^ (x >> shift & 2 ** (64 - shift) - 1)
        x = x * _signed(factor) if isinstance(x, Tensor) else _signed(x * factor)
    return x


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW or sampling.top_p == 0


def _finite(x: Tensor) -> Tensor:
    return x.clamp(_FLOAT.min, _FLOAT.max)


def _history(x: Tensor, s: Sampling, row: _Row) -> tuple[Tensor, Tensor]:
    """Returns the ids before the row, some of them repeated, and what each adds to its count after the prompt."""
    tally = tally_for(s, row.work.tokens, row.position)
    latest = upload(row.work.tokens[tally.length : row.position], torch.int64, x.device)
    added = (torch.arange(tally.length, row.position, device=x.device) >= s.prompt_tokens).to(x.dtype)
    if not tally.length:
        return latest, added
    if (known := s.prepared.get((x.device, "tally"))) is None or known[0] is not tally:
        known = tally, upload(tally.ids, torch.int64, x.device), upload(tally.counts, x.dtype, x.device)
        s.prepared[x.device, "tally"] = known
    return torch.cat([known[1], latest]), torch.cat([known[2], added])


def _adjusted(x: Tensor, s: Sampling, row: _Row) -> Tensor:
    if s.bias:
        if (bias := s.prepared.get((x.device, len(x)))) is None:
            values = [value if value > _FLOAT.min else -math.inf for value in s.bias.values()]
            bias = upload(list(s.bias), torch.int64, x.device), upload(values, torch.float32, x.device)
            s.prepared[x.device, len(x)] = bias
        x = x.index_add(0, *bias)
    if is_penalised(s):
        ids, added = _history(x, s, row)
        seen = torch.zeros_like(x, dtype=torch.bool).index_fill_(0, ids, True)
        counts = torch.zeros_like(x).index_add_(0, ids, added)
        y = _finite(torch.where(x > 0, x / s.repetition_penalty, x * s.repetition_penalty))
        y = _finite(y - torch.where(counts > 0, s.presence_penalty + s.frequency_penalty * counts, 0))
        x = torch.where(seen & (x > -math.inf), y, x)
    return x


def _masked(x: Tensor, row: _Row) -> Tensor:
    if (allowed := row.work.allowed) is None:
        return x
    index = row.position - (row.work.start + row.work.count - row.work.wanted) - 1
    mask = from_bytes(allowed, torch.uint8).view(row.work.wanted, -1)[index].to(x.device, non_blocking=True)
    bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=x.device) & 1
    return torch.where(bits.flatten()[: len(x)].bool(), x, -math.inf)


def _survivors(logits: Tensor, samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """Applies top-k, top-p and min-p. Returns ids, likeliest first, and their weights, which are 0 if dropped."""
    size = logits.shape[1]
    counts = [min(s.top_k or size, size) for s in samplings]
    settings = [
        (1 / s.temperature, k, s.top_p if s.top_p < 1 else math.inf, s.min_p)
        for s, k in zip(samplings, counts, strict=True)
    ]
    inverse, top_k, top_p, min_p = upload(settings, torch.float64, logits.device).split(1, dim=1)
    values, ids = logits.sort(descending=True, stable=True)
    width = max(counts)
    values, ids, rank = values[:, :width], ids[:, :width], torch.arange(width, device=logits.device)
    weights = torch.where(rank < top_k, ((values - values[:, :1]) * inverse.float()).exp(), 0).double()
    mass = weights.cumsum(1)
    kept = mass - weights < top_p * mass[:, -1:] * (1 - _MASS_SLACK)
    kept &= weights >= (min_p * (1 - _MASS_SLACK)).clamp(min=_FLOAT.tiny)
    return ids, torch.where(kept, weights, 0)


def _race(ids: Tensor, weights: Tensor, streams: Sequence[int]) -> Tensor:
    """Draws the token whose weight over an exponential draw is greatest."""
    bits = _mix(upload(streams, torch.int64, ids.device)[:, None] + (ids + 1) * _signed(_GOLDEN))
    uniform = (bits >> 11 & 2**53 - 1 | 1).double() * 2.0**-53
    return ids.gather(1, (weights / -(-uniform).log1p()).argmax(1, keepdim=True))


def _draw(logits: Tensor, rows: Sequence[_Row], top: int) -> dict[str, Tensor]:
    samplings = [row.work.sampling for row in rows if row.work.sampling]
    if any(s.bias or is_penalised(s) for s in samplings) or any(row.work.allowed for row in rows):
        triples = zip(logits, samplings, rows, strict=True)
        logits = torch.stack([_adjusted(_masked(x, row), s, row) for x, s, row in triples])
    peak, best = logits.max(1, keepdim=True)
    if _is_greedy(samplings[0]):
        listing = {"from_ids": best, "from_logprobs": torch.zeros_like(peak)} if top else {}
        return {"ids": best, "peak": peak, **listing}
    ids, weights = _survivors(logits, samplings)
    streams = [
        _mix(_signed(_mix(_signed(s.seed + _GOLDEN)) + row.position * _GOLDEN))
        for s, row in zip(samplings, rows, strict=True)
    ]
    drawn = {"ids": _race(ids, weights, streams), "peak": peak}
    if top:
        drawn |= {"from_ids": ids[:, :top], "from_logprobs": (weights[:, :top] / weights.sum(1, keepdim=True)).log()}
    return drawn


def _queue(logits: Tensor, rows: Sequence[_Row]) -> Callable[[], list[Choice | Exception]]:
    """Queues the sampling of rows that ask for the same things, and returns a function that waits for the results."""
    work = rows[0].work
    found = {"own_peak": logits.amax(1, keepdim=True)}
    if work.sampling:
        found |= _draw(logits, rows, work.top or 0)
    else:
        found["ids"] = upload([row.work.tokens[row.position] for row in rows], torch.int64, logits.device)[:, None]
    if work.top is not None:
        logprobs = logits.log_softmax(1)
        found["logprob"] = _finite(logprobs.gather(1, found["ids"]))
    if work.top:
        found["top_ids"] = logits.argsort(descending=True, stable=True)[:, : work.top]
        found["top_logprobs"] = logprobs.gather(1, found["top_ids"])
    table = torch.cat([values.double() for values in found.values()], 1)  # one copy, and ids are exact in it
    widths = {name: values.shape[1] for name, values in found.items()}

    def read() -> list[Choice | Exception]:
        columns = [part.tolist() for part in table.cpu().split(list(widths.values()), dim=1)]
        return [_choice(dict(zip(widths, row, strict=True))) for row in zip(*columns, strict=True)]

    return read


def _choice(row: dict[str, list[float]]) -> Choice | Exception:
    def listing(name: str) -> list[tuple[int, float]]:
        pairs = zip(row.get(f"{name}_ids", ()), row.get(f"{name}_logprobs", ()), strict=True)
        return [(int(id), logprob) for id, logprob in pairs if logprob > -math.inf]

    if not math.isfinite(row["own_peak"][0]):
        return not_finite()
    if row.get("peak") == [-math.inf]:
        return all_banned()
    return Choice(int(row["ids"][0]), row.get("logprob", [0.0])[0], listing("top"), listing("from"))


def answer(logits: Tensor, batch: Step) -> list[Outcome]:
    """Returns each Work's Outcome, from float32 logits with a row for each wanted token of the batch."""
    alike: dict[object, list[_Row]] = {}
    spans, first = [], 0
    for work in batch:
        spans.append(range(first, first + work.wanted))
        kind = work.top, work.sampling and (_is_greedy(work.sampling),)
        for i in range(0 if work.raw else work.wanted):
            alike.setdefault(kind, []).append(_Row(first + i, work, work.start + work.count - work.wanted + i + 1))
        first += work.wanted

    queued, chunk = [], max(1, CHUNK_LOGITS // logits.shape[1])
    for rows in (group[at : at + chunk] for group in alike.values() for at in range(0, len(group), chunk)):
        indices = [row.index for row in rows]
        chosen = logits if len(rows) == len(logits) else logits[upload(indices, torch.int64, logits.device)]
        queued.append((indices, _queue(chosen, rows)))
    answers = {index: each for indices, read in queued for index, each in zip(indices, read(), strict=True)}

    def outcome(work: Work, span: range) -> Outcome:
        if work.raw:
            return Outcome(logits=to_bytes(logits[span.start : span.stop]) if span else None)
        choices: list[Choice] = []
        for index in span:
            if isinstance(each := answers[index], Exception):
                return Outcome(choices, error=each)
            choices.append(each)
        return Outcome(choices)

    return [outcome(work, span) for work, span in zip(batch, spans, strict=True)]
