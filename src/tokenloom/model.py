"""A loaded model: the calls that users make."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NoReturn, Unpack, overload

from tokenloom.errors import TokenloomError, errors_within
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import with_paths
from tokenloom.options import Array, Options, Prompt, Request, offset_seed
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.pipeline import Pipeline
from tokenloom.pipeline.scoring import Logits
from tokenloom.results import Completion, ModelInfo, Progress, Token
from tokenloom.streams import AsyncStream, Stream
from tokenloom.tokenizer import Tokenizer


class Model(Tokenizer, AbstractContextManager["Model"]):
    """A model from `load`. Any number of threads may call it at once, and their requests share its steps."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.encoder)
        self._pipeline = pipeline

    @property
    def info(self) -> ModelInfo:
        return self._pipeline.info

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continues a string or token ids, or replies to a list of messages."""
        job = self._pipeline.prepare(with_paths(prompt), options)
        self._pipeline.run([job])
        assert job.completion is not None
        return job.completion

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: Literal[False] = False,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> list[Completion]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> list[Completion | Exception]: ...

    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool = False,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> list[Any]:
        """Returns completions in order, from one continuous batch. A shared seed gives item i `seed + i`.

        The first failure stops them all and is raised, unless `return_errors` puts each in its item's place.
        """
        prompts = _listed("prompts", prompts, "a list of prompts")
        report = _reporter(progress, "Generating", len(prompts))
        checks.boolean("return_errors", return_errors)
        shared = self._pipeline.options.check(options)
        items: list[Generation | TokenloomError] = []
        for index, item in enumerate(prompts):
            request = item if isinstance(item, Request) else Request(item)
            seed = {"seed": offset_seed(shared["seed"], index)} if "seed" in shared else {}
            own = {name: value for name, value in request.options.items() if value is not None}
            try:
                items.append(self._pipeline.prepare(with_paths(request.prompt), shared | seed | own))
            except TokenloomError as error:
                if not return_errors:
                    raise error.within(f"Prompt {index}") from None
                items.append(error)
        jobs = [item for item in items if isinstance(item, Generation)]
        report(refused := len(items) - len(jobs))
        failed = self._pipeline.try_all(jobs, not return_errors, progress and (lambda done: report(refused + done)))
        if isinstance(failed, Generation) and (failure := failed.error) and not return_errors:
            raise failure.within(f"Prompt {items.index(failed)}") if isinstance(failure, TokenloomError) else failure
        report(len(items))
        return [item.error or item.completion if isinstance(item, Generation) else item for item in items]

    def sample(self, prompt: Prompt, n: int, **options: Unpack[Options]) -> list[Completion]:
        """Returns `n` independent completions of one prompt, which is computed once. The first is `generate`'s."""
        jobs = self._pipeline.prepare_choices(with_paths(prompt), options, checks.integer("n", n, 1))
        self._pipeline.run(jobs)
        return [job.completion for job in jobs if job.completion]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, a piece at a time. The last piece has the completion."""
        return Stream(self._pipeline.engine, self._pipeline.prepare(with_paths(prompt), options, streamed=True))

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """Like `stream`, for `async for`."""
        return AsyncStream(self._pipeline.engine, self._pipeline.prepare(with_paths(prompt), options, streamed=True))

    def score(
        self, prompt: Prompt, continuation: str | Sequence[int] | None = None, *, logprobs: int = 0, **unknown: NoReturn
    ) -> list[Token]:
        """Scores each token of the continuation, or of the prompt after its first, and lists the `logprobs` likeliest.

        A continuation is tokenised on its own, so the prompt's tokens do not depend on it.
        """
        checks.known_names(unknown, ["logprobs"])
        top = checks.integer("logprobs", logprobs, 0, self.info.vocab_size)
        job = self._pipeline.prepare_score(with_paths(prompt), continuation, top)
        self._pipeline.run([job])
        return job.scores

    def score_many(
        self,
        items: Iterable[Prompt | tuple[Prompt, str | Sequence[int] | Array]],
        logprobs: int = 0,
        *,
        progress: Progress | None = None,
    ) -> list[list[Token]]:
        """Returns `score` for each prompt or (prompt, continuation). A prompt that several share is computed once."""
        items = _listed("items", items, "a list of prompts, or of (prompt, continuation)")
        report = _reporter(progress, "Scoring", len(items))
        top, jobs, done = checks.integer("logprobs", logprobs, 0, self.info.vocab_size), [], 0
        for index, item in enumerate(items):
            prompt, continuation = item if _is_pair(item) else (item, None)
            with errors_within(f"Item {index}"):
                jobs.append(self._pipeline.prepare_score(with_paths(prompt), continuation, top))
        report(0)
        for indices in self._pipeline.run_scores(jobs):
            report(done := done + len(indices))
        return [job.scores for job in jobs]

    def logits(self, token_ids: Sequence[int] | Array) -> Logits:
        """Returns logits, [tokens, vocabulary]. Row i is for the token that follows `token_ids[i]`."""
        job = self._pipeline.prepare_logits(checks.token_ids("token_ids", token_ids, self.info.vocab_size))
        self._pipeline.run([job])
        return job.logits

    def hidden_states(self, prompt: Prompt, layer: int = -1) -> Logits:
        """Returns [tokens, width]. As in Transformers, layer 0 is the embedding and -1 follows the final norm."""
        job = self._pipeline.prepare_hidden(with_paths(prompt), layer)
        self._pipeline.run([job])
        return job.rows

    def embed(
        self,
        texts: Iterable[str],
        kind: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        *,
        progress: Progress | None = None,
    ) -> Logits:
        """Returns [texts, width], pooled and normalised as the checkpoint says. `kind` names one of its prompts."""
        request = self._pipeline.abilities.embedder().embedding(texts, kind, dimensions, truncate)
        return self._pipeline.run_pooled(request, _reporter(progress, "Embedding", len(request.texts)))

    def rerank(self, query: str, documents: Iterable[str], truncate: bool = False) -> Logits:
        """Returns the model's own score for each document, in the order given. A higher one is more relevant."""
        request = self._pipeline.abilities.reranker().reranking(query, documents, truncate)
        return self._pipeline.run_pooled(request, lambda done: None)[:, 0]

    def close(self) -> None:
        """Frees the weights, cache and threads. Requests that are still open fail."""
        self._pipeline.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tokenloom.Model {self.info.family}, {self.info.parameters:,} parameters, {self.info.bits} bits>"


def _listed(name: str, value: Any, expected: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        checks.refuse(name, value, expected)
    return list(value)


def _is_pair(item: object) -> bool:
    """A prompt may have two entries too, but they are ids or messages."""
    if not isinstance(item, list | tuple) or len(item) != 2:
        return False
    return isinstance(item[0], Sequence) or getattr(item[0], "ndim", 0) > 0


def _reporter(progress: Progress | None, task: str, total: int) -> Callable[[int], object]:
    if progress is not None and not callable(progress):
        checks.refuse("progress", progress, "a function of (task, done, total)")
    return lambda done: progress and progress(task, done, total)


def pipeline_of(model: Model) -> Pipeline:
    """Returns the internal interface behind a Model, for the parts of Tokenloom that are handed one."""
    return model._pipeline
