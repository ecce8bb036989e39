"""`generate` for a caller whose functions see every row at once. The engine's own rows do not keep in step."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.compat import _processors
from tokenloom.compat._arrays import as_numpy, like, plain
from tokenloom.errors import ArgumentError, GenerationError
from tokenloom.model import Model, pipeline_of
from tokenloom.options import Request


@dataclass(frozen=True)
class GenerateCall:
    """A `generate` call in Tokenloom's terms, with an item in each list for every sequence that it returns."""

    given: Any  # the caller's ids, whose kind of array its functions get
    rows: list[list[int]]  # as given
    prompts: list[list[int]]  # without padding
    options: dict[str, Any]
    pad: int
    processors: _processors.LogitsProcessorList
    criteria: _processors.StoppingCriteriaList
    returns_dict: bool
    scores: list[Any] | None  # takes each step's

    @property
    def is_stepwise(self) -> bool:
        return bool(self.processors or self.criteria) or self.scores is not None

    def only_prompt(self, taker: str) -> list[int]:
        if len(self.prompts) > 1:
            raise ArgumentError(
                f"There are {len(self.prompts)} sequences, but {taker} takes one. "
                "Give ids shaped [1, n], and leave num_return_sequences at 1"
            )
        return self.prompts[0]


def _warpers(options: dict[str, Any]) -> _processors.LogitsProcessorList:
    stages = [
        (_processors.TemperatureLogitsWarper, options["temperature"], 1),
        (_processors.TopKLogitsWarper, options["top_k"], 0),
        (_processors.TopPLogitsWarper, options["top_p"], 1),
        (_processors.MinPLogitsWarper, options["min_p"], 0),
    ]
    return _processors.LogitsProcessorList(
        stage(value) for stage, value, off in stages if options["temperature"] and value != off
    )


def _next_scores(model: Model, call: GenerateCall, texts: dict[int, list[int]], may_end: bool) -> Any:
    """Returns [rows, vocabulary], after the bans and penalties. The rows that are not in `texts` have zeros."""
    import numpy as np

    scores = np.zeros((len(call.rows), model.info.vocab_size), np.float32)

    def keep(row: int, ids: Any, logits: Any) -> Any:
        scores[row] = logits
        return logits

    requests = [Request(ids, logits_processor=partial(keep, row)) for row, ids in texts.items()]
    options: dict[str, Any] = call.options | {"max_tokens": 1, "min_tokens": int(not may_end), "temperature": 0}
    model.generate_many(requests, **options)
    return scores


def steps(model: Model, call: GenerateCall) -> Generator[list[int], None, None]:
    """Yields each step's tokens, with padding for the rows that have ended."""
    import numpy as np

    pipeline, options = pipeline_of(model), call.options
    stops = [stop.encode() for stop in pipeline.options.resolve(options).stop]
    ends = options["stop_ids"] if options["ignore_eos"] else pipeline.end_ids
    warpers, random = _warpers(options), np.random.default_rng(options.get("seed"))
    texts, replies, ids = dict(enumerate(map(list, call.prompts))), [b""] * len(call.rows), np.array(call.rows)
    for step in range(options["max_tokens"]):
        scores = _next_scores(model, call, texts, step >= options["min_tokens"])
        processed = as_numpy(call.processors(like(call.given, ids.copy()), like(call.given, scores, "float32")))
        if processed.shape != scores.shape or not np.isfinite(processed[list(texts)].max(1)).all():
            raise GenerationError(f"logits_processor must return scores shaped {list(scores.shape)} that allow a token")
        scores = warpers(None, processed)
        if call.scores is not None:
            call.scores.append(like(call.given, scores, "float32"))
        tokens = [call.pad] * len(call.rows)
        for row, text in texts.items():
            left = np.flatnonzero(scores[row] > -np.inf)
            noise = random.gumbel(size=len(left)) if options["temperature"] else 0
            tokens[row] = int(left[np.argmax(scores[row, left] + noise)])
            text.append(tokens[row])
        yield tokens
        ids = np.column_stack([ids, tokens])
        met = plain(call.criteria(like(call.given, ids.copy()), call.scores and tuple(call.scores)))
        for row, token in [(row, tokens[row]) for row in texts]:
            before, replies[row] = len(replies[row]), replies[row] + pipeline.codec.bytes[token]
            has_stop = any(stop in replies[row][max(before - len(stop) + 1, 0) :] for stop in stops)
            is_full = len(texts[row]) >= model.info.usable_context_length
            if met[row] or token in ends or is_full or (has_stop and step + 1 >= options["min_tokens"]):
                del texts[row]
        if not texts:
            return
