"""42dot LLM's `inference.py`."""

import math
import sys
from collections import deque
from collections.abc import Generator
from typing import Any

from tokenloom.compat import _processors
from tokenloom.compat._arrays import as_numpy, like
from tokenloom.compat._causal_lm import CausalLM
from tokenloom.compat._devices import check_device
from tokenloom.compat._keywords import draw_seed
from tokenloom.compat._tokenizer import AutoTokenizer
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.options import NO_CHECKPOINT_RULES, Options
from tokenloom.results import Token
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.tokenizer import codec_of

__all__ = ["generate_stream", "load_model", "prepare_logits_processor"]

_SHOWN = 5  # candidates, and draws
_LEAST_TEMPERATURE = 1e-5
_PLAIN: Options = {**NO_CHECKPOINT_RULES, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def prepare_logits_processor(
    temperature: float, repetition_penalty: float, top_p: float, top_k: int
) -> _processors.LogitsProcessorList:
    """Returns processors for temperature, penalty, top-p and top-k, in that order, leaving out those that are off."""
    processors = _processors.LogitsProcessorList()
    if _LEAST_TEMPERATURE <= checks.number("temperature", temperature, 0, 1e30) != 1:
        processors.append(_processors.TemperatureLogitsWarper(temperature))
    if checks.number("repetition_penalty", repetition_penalty, 0, 1e30) > 1:
        processors.append(_processors.RepetitionPenaltyLogitsProcessor(repetition_penalty))
    if 1e-8 <= checks.number("top_p", top_p, -math.inf, math.inf) < 1:
        processors.append(_processors.TopPLogitsWarper(top_p))
    if checks.integer("top_k", top_k, -1) > 0:
        processors.append(_processors.TopKLogitsWarper(top_k))
    return processors


def load_model(
    model: Source, temperature: float, repetition_penalty: float, top_p: float, top_k: int, device: str
) -> tuple[CausalLM, AutoTokenizer, _processors.LogitsProcessorList]:
    processors = prepare_logits_processor(temperature, repetition_penalty, top_p, top_k)
    loaded = CausalLM(model, device)
    return loaded, AutoTokenizer(codec_of(loaded.native), model, add_bos_token=True), processors


class _Processing:
    """Runs Transformers' kind of processors as Tokenloom's. With `keeps`, their results wait in `kept`."""

    def __init__(self, given: Any, keeps: bool) -> None:
        self._processors = _processors.LogitsProcessorList(given if isinstance(given, list | tuple) else [given])
        if not all(map(callable, self._processors)):
            checks.refuse("logits_processor", given, "a list of functions of (input_ids, scores)")
        torch, are_ours = sys.modules.get("torch"), all(isinstance(p, _processors.OnNumpy) for p in self._processors)
        self._example = torch.empty(0) if torch and not are_ours else None
        self.kept: deque[Any] = deque(maxlen=None if keeps else 0)

    def __call__(self, ids: Any, logits: Any) -> Any:
        scores = self._processors(like(self._example, ids[None]), like(self._example, logits[None], "float32"))
        self.kept.append(row := as_numpy(scores)[0])
        return row


def generate_stream(
    model: CausalLM,
    tokenizer: Any,
    logits_processor: Any,
    prompt: str,
    temperature: float,
    repetition_penalty: float,
    top_p: float,
    top_k: int,
    max_new_tokens: int,
    device: str,
    debug: bool,
) -> Generator[dict[str, Any], None, None]:
    """Yields the reply so far after every other token, or with `debug` after each, and then a summary.

    It samples from what the processor gives, or with a `temperature` of 0 takes the likeliest of that. The other
    sampling arguments only stand in for a processor of None. `device` does not move the model.
    """
    check_device(device)
    if not isinstance(model, CausalLM):
        checks.refuse("model", model, "one from load_model")
    own = prepare_logits_processor(temperature, repetition_penalty, top_p, top_k)
    processing, is_greedy = (
        _Processing(own if logits_processor is None else logits_processor, debug),
        temperature < _LEAST_TEMPERATURE,
    )
    ids, seed = list(tokenizer(prompt).input_ids), draw_seed()
    options: Options = {
        **_PLAIN,
        "logits_processor": processing,
        "temperature": 0 if is_greedy else 1,
        "max_tokens": checks.integer("max_new_tokens", max_new_tokens, 0),
        "stop_ids": [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        "seed": seed,
        "logprobs": _SHOWN if debug else None,
    }
    # The pieces' own text would end in U+FFFD when the limit falls inside a character.
    codec, detokenizer, text, is_first = codec_of(model.native), Detokenizer(()), "", True
    with model.native.stream(ids, **options) as pieces:
        for index, piece in enumerate(pieces):
            for id in piece.token_ids:
                if id not in codec.special_ids:
                    text += detokenizer.feed(_as_first(codec, id) if is_first else codec.bytes[id])[0]
                    is_first = False
                if piece.tokens:
                    scores = processing.kept.popleft()
                    drawn = [(id, 1.0)] if is_greedy else _draws(id, scores, [seed, index])
                    yield {"text": text, **_details(piece.tokens[0], drawn, tokenizer), "finish_reason": None}
                elif index % 2 == 0 or piece.completion:
                    yield {"text": text, "finish_reason": None}
    reply = piece.completion
    assert reply is not None
    new = len(reply.token_ids)
    yield {
        "text": text,
        "output_ids": ids + reply.token_ids,
        "usage": {"prompt_tokens": len(ids), "completion_tokens": new, "total_tokens": len(ids) + new},
        "finish_reason": reply.finish_reason,
    }


def _as_first(codec: Codec, id: int) -> bytes:
    """A token's bytes at the start of a text, where SentencePiece drops a space."""
    data = codec.bytes[id]
    return data if codec.decode([id], False).startswith(" ") else data.removeprefix(b" ")


def _draws(first: int, scores: Any, seed: list[int]) -> list[tuple[int, float]]:
    """Goes on drawing without replacement after `first`, and returns the tokens with their probabilities."""
    import numpy as np

    weights = np.exp(scores - scores.max(), dtype=np.float64)
    others = np.setdiff1d(np.flatnonzero(weights), [first], assume_unique=True)
    keys = scores[others] + np.random.default_rng(seed).gumbel(size=len(others))
    return [(int(id), float(weights[id] / weights.sum())) for id in (first, *others[np.argsort(-keys)[: _SHOWN - 1]])]


def _details(token: Token, drawn: list[tuple[int, float]], tokenizer: Any) -> dict[str, Any]:
    def entry(id: int, probability: float) -> dict[int, list[Any]]:
        return {id: [tokenizer.decode(id), round(probability, 4)]}

    return {
        "candidates": [entry(each.id, math.exp(each.logprob)) for each in token.top],
        "selected": [entry(*each) for each in drawn],
    }
