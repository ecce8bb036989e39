"""42dot LLM's `inference.py`."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from tokenloom.backends import Choice
from tokenloom.compat import _processors
from tokenloom.compat._causal_lm import CausalLM
from tokenloom.compat._devices import check_device
from tokenloom.compat._keywords import draw_seed
from tokenloom.compat._tokenizer import AutoTokenizer
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of
from tokenloom.options import NO_CHECKPOINT_RULES
from tokenloom.pipeline.decoding import SamplerExtras
from tokenloom.streams import Stream
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.tokenizer import codec_of

__all__ = ["generate_stream", "load_model", "prepare_logits_processor"]

_SHOWN = 5  # candidates, and draws
_DEEPEST = 20_000  # a token that ranks lower has a probability of 0 to four places

# The classes that `prepare_logits_processor` uses, here and in Transformers, in its order.
_STAGES = ("TemperatureLogitsWarper", "RepetitionPenaltyLogitsProcessor", "TopPLogitsWarper", "TopKLogitsWarper")


def _options(temperature: float, repetition_penalty: float, top_p: float, top_k: int) -> dict[str, Any]:
    """Translates 42dot's sampling arguments. One outside the range where 42dot applies it becomes neutral."""
    temperature = checks.number("temperature", temperature, 0, 1e30)
    top_p = checks.number("top_p", top_p, -math.inf, math.inf)
    return {
        "temperature": temperature if temperature >= 1e-5 else 0,
        "repetition_penalty": max(checks.number("repetition_penalty", repetition_penalty, 0, 1e30), 1),
        "top_p": top_p if 1e-8 <= top_p < 1 else 1,
        "top_k": max(checks.integer("top_k", top_k, -1), 0),
    }


def prepare_logits_processor(
    temperature: float, repetition_penalty: float, top_p: float, top_k: int
) -> _processors.LogitsProcessorList:
    """Returns processors for temperature, penalty, top-p and top-k, in that order, leaving out those that are off."""
    options = _options(temperature, repetition_penalty, top_p, top_k)
    processors = _processors.LogitsProcessorList()
    if options["temperature"] not in (0, 1):
        processors.append(_processors.TemperatureLogitsWarper(options["temperature"]))
    if options["repetition_penalty"] > 1:
        processors.append(_processors.RepetitionPenaltyLogitsProcessor(options["repetition_penalty"]))
    if options["top_p"] < 1:
        processors.append(_processors.TopPLogitsWarper(options["top_p"]))
    if options["top_k"]:
        processors.append(_processors.TopKLogitsWarper(options["top_k"]))
    return processors


def load_model(
    model: Source, temperature: float, repetition_penalty: float, top_p: float, top_k: int, device: str
) -> tuple[CausalLM, AutoTokenizer, _processors.LogitsProcessorList]:
    processors = prepare_logits_processor(temperature, repetition_penalty, top_p, top_k)
    loaded = CausalLM(model, device)
    return loaded, AutoTokenizer(codec_of(loaded.native), add_bos_token=True), processors


def _penalty_of(processors: object) -> float:
    """Reads the repetition penalty from a list of processors. None is called, since the engine's sampler filters."""
    if not isinstance(processors, list | tuple | None):
        checks.refuse("logits_processor", processors, "a list from prepare_logits_processor")
    stages, penalty = iter(_STAGES), 1.0
    for processor in processors or ():
        name = type(processor).__name__
        if name not in stages:  # which also passes the stages up to it
            raise ArgumentError(f"logits_processor cannot run {name} there. It takes, in order, {', '.join(_STAGES)}")
        penalty = getattr(processor, "penalty", penalty)
    return penalty


def generate_stream(
    model: CausalLM,
    tokenizer: Any,
    logits_processor: Sequence[object] | None,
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

    The sampling arguments outrank the processor's, except that its penalty applies when theirs is off. `device`
    is where the original makes its input tensors, so it does not move the model.
    """
    check_device(device)
    if not isinstance(model, CausalLM):
        checks.refuse("model", model, "one from load_model")
    options, penalty = _options(temperature, repetition_penalty, top_p, top_k), _penalty_of(logits_processor)
    if options["repetition_penalty"] == 1:
        options["repetition_penalty"] = penalty
    options |= {
        **NO_CHECKPOINT_RULES,
        "min_p": 0,
        "max_tokens": checks.integer("max_new_tokens", max_new_tokens, 0),
        "stop_ids": [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        "seed": draw_seed(),
    }
    pipeline, choices = pipeline_of(model.native), deque[Choice]()
    extras = SamplerExtras(top_p_first=True)
    if debug:
        survivors = (options["top_k"] or _DEEPEST) if options["temperature"] else 1
        depth = min(max(survivors, _SHOWN), _DEEPEST, pipeline.info.vocab_size)
        extras = SamplerExtras(top_p_first=True, runners_up=_SHOWN - 1, top=depth, observe=choices.append)

    ids = list(tokenizer(prompt).input_ids)
    # The pieces' own text would end in U+FFFD when the limit falls inside a character.
    codec, detokenizer, text, is_first = pipeline.codec, Detokenizer(()), "", True
    with Stream(pipeline.engine, pipeline.prepare(ids, options, streamed=True, extras=extras)) as pieces:
        for index, piece in enumerate(pieces):
            for id in piece.token_ids:
                if id not in codec.special_ids:
                    text += detokenizer.feed(_as_first(codec, id) if is_first else codec.bytes[id])[0]
                    is_first = False
                if debug:
                    yield {"text": text, **_details(choices.popleft(), tokenizer), "finish_reason": None}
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


def _details(choice: Choice, tokenizer: Any) -> dict[str, Any]:
    def entry(id: int, logprob: float) -> dict[int, list[Any]]:
        return {id: [tokenizer.decode(id), round(math.exp(logprob), 4)]}

    filtered = dict(choice.sampled_from)
    return {
        "candidates": [entry(*candidate) for candidate in choice.top[:_SHOWN]],
        "selected": [entry(id, filtered.get(id, -math.inf)) for id in (choice.id, *choice.runners_up)],
    }
