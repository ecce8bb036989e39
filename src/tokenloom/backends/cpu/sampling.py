"""Requests to the native sampler, and its answers. native/ops/sample.cpp gives the slots' layout."""

from array import array
from collections.abc import Sequence
from typing import Any

from tokenloom.backends import Choice, Outcome, Sampling, Work, all_banned, not_finite
from tokenloom.backends.history import tally_for

_NOT_FINITE, _ALL_BANNED = -2, -3
_LARGEST_FLOAT = 3.4e38
_ID, _LOGPROB = array("i", [0]), array("f", [0])


def sampling_args(sampling: Sampling, vocab_size: int) -> dict[str, Any]:
    return {
        "seed": (sampling.seed + 2**63) % 2**64 - 2**63,
        "prompt_tokens": sampling.prompt_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k if sampling.top_k < vocab_size else 0,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "bias_ids": array("i", sampling.bias),
        "bias_values": array("f", [b if b > -_LARGEST_FLOAT else float("-inf") for b in sampling.bias.values()]),
    }


def answer_slots(rows: int, sampling: dict[str, Any] | None, top: int | None) -> dict[str, Any]:
    """Returns the fields that ask the sampler about a sequence's wanted rows, with buffers for its answers."""
    slots = rows * (1 + 2 * (top or 0))
    return {"sampling": sampling, "top": top, "ids": _ID * slots, "logprobs": None if top is None else _LOGPROB * slots}


def request(work: Work, vocab_size: int) -> dict[str, Any]:
    """Returns all that the sampler needs to know of a sequence's wanted rows, with buffers for its answers."""
    if not (sampling := work.sampling):
        return answer_slots(work.wanted, None, work.top)
    if (options := sampling.prepared.get(vocab_size)) is None:
        options = sampling.prepared[vocab_size] = sampling_args(sampling, vocab_size)
    fields = answer_slots(work.wanted, options, work.top)
    fields["allowed"] = work.allowed
    if (tally := tally_for(sampling, work.tokens, work.start + work.count - work.wanted + 1)).length:
        fields["tally"] = {"length": tally.length, "ids": tally.ids, "counts": tally.counts}
    return fields


def read_answers(rows: int, slots: dict[str, Any]) -> Outcome:
    ids = slots["ids"]
    if len(ids) == 1 and slots["logprobs"] is None and ids[0] >= 0:  # nearly every step
        return Outcome([Choice(ids[0])])
    return _read_rows(rows, ids, slots["logprobs"], slots["top"] or 0)


def _read_rows(rows: int, ids: Sequence[int], logprobs: Sequence[float], top: int) -> Outcome:
    width = len(ids) // rows

    def listing(start: int) -> list[tuple[int, float]]:
        return [(ids[i], logprobs[i]) for i in range(start, start + top) if ids[i] >= 0]

    choices: list[Choice] = []
    for at in range(0, len(ids), width):
        if ids[at] == _NOT_FINITE:
            return Outcome(choices, error=not_finite())
        if ids[at] == _ALL_BANNED:
            return Outcome(choices, error=all_banned())
        choices.append(Choice(ids[at], logprobs[at] if logprobs else 0.0, listing(at + 1), listing(at + 1 + top)))
    return Outcome(choices)
