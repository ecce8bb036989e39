"""A loaded model: the calls that users make."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from operator import eq
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, Unpack, overload

from tokenloom import checks, host
from tokenloom.chat.conversation import Conversation, Ending, is_chat
from tokenloom.engine.draft_model import DraftModel, check_vocabulary
from tokenloom.engine.engine import Engine
from tokenloom.engine.generation import Extras, GenerationJob, Window
from tokenloom.engine.job import Job
from tokenloom.engine.scoring import LogitsJob, RowsJob, ScoreJob
from tokenloom.errors import ArgumentError, OutOfMemoryError, TokenloomError
from tokenloom.options import Array, OptionReader, Options, Prompt, Request, Settings
from tokenloom.results import Completion, ModelInfo, Token
from tokenloom.streams import AsyncStream, Stream
from tokenloom.text.codec import Codec
from tokenloom.text.control_tokens import has_channels
from tokenloom.text.long_text import TooManyTokensError
from tokenloom.tokenizer import ReadPrompt, Tokenizer
from tokenloom.units import format_bytes

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    from tokenloom.structure.compiler import Compiler


class Model(Tokenizer):
    """Get one from `load`. Any number of threads may call it at once: their requests share its steps."""

    def __init__(
        self, engine: Engine, codec: Codec, options: OptionReader, end_ids: Set[int], info: ModelInfo, cache_tokens: int
    ) -> None:
        super().__init__(codec, info.vocab_size)
        self._engine = engine
        self._options = options
        self._end_ids = end_ids
        self._info = info
        self._cache_tokens = cache_tokens
        self._window = info.usable_context_length

    @property
    def info(self) -> ModelInfo:
        return self._info

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continues a string or token ids, or replies to a list of messages."""
        job = self._generation(prompt, options, streamed=False)
        self._run(job)
        assert job.completion is not None
        return job.completion

    @overload
    def generate_many(
        self, prompts: Iterable[Prompt | Request], *, return_errors: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Completion]: ...

    @overload
    def generate_many(
        self, prompts: Iterable[Prompt | Request], *, return_errors: bool, **options: Unpack[Options]
    ) -> list[Completion | Exception]: ...

    def generate_many(
        self, prompts: Iterable[Prompt | Request], *, return_errors: bool = False, **options: Unpack[Options]
    ) -> list[Any]:
        """Completions in order, from one continuous batch. A shared seed gives item i `seed + i`.

        The first failure stops them all and is raised, unless `return_errors` puts each in its item's place.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            checks.refuse("prompts", prompts, "a list of prompts")
        checks.boolean("return_errors", return_errors)
        shared = self._options.check(options)
        items: list[GenerationJob | TokenloomError] = []
        for index, item in enumerate(prompts):
            request = item if isinstance(item, Request) else Request(item)
            seed = {"seed": _next_seed(shared["seed"], index)} if "seed" in shared else {}
            own = {name: value for name, value in request.options.items() if value is not None}
            try:
                items.append(self._generation(request.prompt, shared | seed | own, streamed=False))
            except TokenloomError as error:
                if not return_errors:
                    raise _for_prompt(index, error) from None
                items.append(error)
        failed = self._run_all([item for item in items if isinstance(item, Job)], stop_at_failure=not return_errors)
        if isinstance(failed, GenerationJob) and failed.error and not return_errors:
            raise _for_prompt(items.index(failed), failed.error)
        return [item.error or item.completion if isinstance(item, Job) else item for item in items]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, a piece at a time. The last piece has the completion."""
        return stream_with(self, prompt, options, None)

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """Like `stream`, for `async for`."""
        job = self._generation(prompt, options, streamed=True)
        self._engine.submit([job])
        return AsyncStream(self._engine, job)

    def score(
        self, prompt: Prompt, continuation: str | Sequence[int] | None = None, *, logprobs: int = 0, **unknown: NoReturn
    ) -> list[Token]:
        """A Token for each token of the continuation, or of the prompt after its first, with the `logprobs` likeliest.

        A continuation is tokenised on its own, so the prompt's tokens do not depend on it.
        """
        checks.known_names(unknown, ["logprobs"])
        top = checks.integer("logprobs", logprobs, 0, self._vocab_size)
        ids = self._prompt_ids(self._read(prompt, (), None))
        first = 1 if continuation is None else len(ids)
        if isinstance(continuation, str):
            text = checks.text("continuation", continuation)
            with self._refusing_long_text():
                ids += self._codec.encode_continuation(text, self._vocab_size, self._info.context_length)
        elif continuation is not None:
            ids += checks.token_ids("continuation", continuation, self._vocab_size)
        self._check_length(len(ids), 0)
        job = ScoreJob(ids, first, top, self._codec)
        self._run(job)
        return job.scores

    def logits(self, token_ids: Sequence[int] | Array) -> "npt.NDArray[np.float32]":
        """[tokens, vocabulary]: row i is for the token that follows `token_ids[i]`."""
        ids = self._prompt_ids(checks.token_ids("token_ids", token_ids, self._vocab_size))
        self._check_length(len(ids), 0)
        size = 4 * len(ids) * self._vocab_size
        if size > 2**28 and size > (available := host.available_memory()):
            raise OutOfMemoryError(
                f"These logits would take {format_bytes(size)}, but only {format_bytes(available)} is available. "
                "Use score, which keeps only what is asked for"
            )
        job = LogitsJob(ids, self._vocab_size)
        self._run(job)
        return job.logits

    def close(self) -> None:
        """Frees the weights, cache and threads. Requests that are still open fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tokenloom.Model {self._info.family}, {self._info.parameters:,} parameters, {self._info.bits} bits>"

    def _prompt_ids(
        self, prompt: ReadPrompt, add_special_tokens: bool | None = None, parse_special_tokens: bool | None = None
    ) -> list[int]:
        with self._refusing_long_text():
            ids = self._encode(prompt, add_special_tokens, parse_special_tokens, self._info.context_length)
        if not ids or prompt == "":
            raise ArgumentError("The prompt is empty. Give some text, token ids or messages")
        return ids

    @contextmanager
    def _refusing_long_text(self) -> Iterator[None]:
        try:
            yield
        except TooManyTokensError as error:
            raise self._far_too_long(error.at_least) from None

    def _far_too_long(self, at_least: int) -> ArgumentError:
        return ArgumentError(
            f"The prompt has at least {at_least} tokens and the context window is {self._info.context_length}. "
            "Shorten it, or raise context_length if the model allows"
        )

    def _check_length(self, tokens: int, room: int) -> None:
        if tokens + room <= self._window:
            return
        reply = ", which leaves no room for a reply" if tokens <= self._window else ""
        if tokens + room > self._info.context_length:
            raise ArgumentError(
                f"The prompt has {tokens} tokens and the context window is {self._info.context_length}{reply}. "
                "Shorten it, or raise context_length if the model allows"
            )
        raise ArgumentError(
            f"The prompt has {tokens} tokens and the cache holds {self._window}{reply}. "
            "Shorten it, or raise cache_bytes"
        )

    def _generation(
        self, prompt: object, options: Mapping[str, Any], streamed: bool, extras: Extras | None = None
    ) -> GenerationJob:
        if is_chat(prompt) and options.get("split_reasoning") is None and has_channels(self._codec.template):
            options = {**options, "split_reasoning": True}
        settings = self._options.settings(options)
        if is_chat(prompt) and len(prompt) > self._info.context_length:
            raise self._far_too_long(len(prompt))
        read = self._read(prompt, settings.shown_tools, settings.template_args)
        ids = self._prompt_ids(read, settings.add_special_tokens, settings.parse_special_tokens)
        self._check_length(len(ids), 0 if settings.max_tokens == 0 else 1)
        chat = read if isinstance(read, Conversation) else None
        begun = chat.messages[-1].content if chat and chat.is_open else ""
        reader, grammar, end_ids = None, settings.structure, self._end_ids
        if settings.shown_tools or settings.split_reasoning or (begun and settings.structure):
            from tokenloom.replies.plan import plan_reply

            reader, grammar = plan_reply(self._codec, settings, bool(chat and not chat.is_open), ids, begun)
            ends = map(self._codec.token_to_id, reader.ends)
            end_ids = end_ids | {id for id in ends if id is not None and id < self._info.vocab_size}
        constrain = partial(self._compiler.start, grammar) if grammar else None
        extras = extras or Extras()
        window = Window(self._window, "cache_bytes" if self._window < self._info.context_length else "context_length")
        job = GenerationJob(
            ids, settings, self._codec, self._vocab_size, end_ids, window, streamed, extras, constrain, reader
        )
        if self._engine.takes_snapshots and chat:
            with suppress(TokenloomError):  # a template may insist on its generation prompt
                job.stable = self._before_generation_prompt(chat, settings, ids)
        return job

    def _before_generation_prompt(self, chat: Conversation, settings: Settings, ids: Sequence[int]) -> int:
        """How many of `ids` the next turn is sure to start with. Its template may drop the rest, such as `<think>`."""
        closed = replace(chat, ending=Ending.CLOSED)
        bare = self._prompt_ids(closed, settings.add_special_tokens, settings.parse_special_tokens)
        return sum(1 for _ in takewhile(bool, map(eq, bare, ids[:-1])))

    @cached_property
    def _compiler(self) -> "Compiler":
        from tokenloom.structure.compiler import Compiler

        return Compiler(self._codec, self._vocab_size, self._end_ids)

    def _run_all(self, jobs: Sequence[Job], stop_at_failure: bool) -> Job | None:
        """Returns the first that failed."""
        pending, failures = deque(jobs), list[Job]()
        for job in jobs:
            job.failures = failures

        def finished() -> bool:
            while pending and pending[0].done:
                pending.popleft()
            return not pending or (stop_at_failure and bool(failures))

        try:
            self._engine.submit(jobs)
            self._engine.wait(finished)
        finally:
            self._engine.cancel(jobs)
        return failures[0] if failures else None

    def _run(self, job: Job) -> None:
        self._run_all([job], stop_at_failure=True)
        if job.error:
            raise job.error


def _for_prompt(index: int, error: BaseException) -> BaseException:
    return type(error)(f"Prompt {index}: {error}") if isinstance(error, TokenloomError) else error


def _next_seed(seed: int, index: int) -> int:
    return seed + index if seed + index < 2**64 else seed + index - 2**64


def stream_with(model: Model, prompt: Prompt, options: Mapping[str, Any], extras: Extras | None) -> Stream:
    job = model._generation(prompt, options, streamed=True, extras=extras)
    model._engine.submit([job])
    return Stream(model._engine, job)


def as_draft_model(draft: Model, codec: Codec, vocab_size: int) -> DraftModel:
    check_vocabulary(draft._codec, draft.info.vocab_size, codec, vocab_size)
    return DraftModel(draft._engine, draft._window, vocab_size, draft.info.decode_bytes)


def interactive_defaults(model: Model) -> dict[str, Any]:
    """The commands' sampling options. Neutral values ramble, so these stand in where the checkpoint is silent."""
    return {"temperature": 0.8, "top_k": 40, "top_p": 0.95} | model._options.defaults


def checked_options(model: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, for many requests to share."""
    checked = model._options.check(options)
    model._options.settings(checked)
    return checked


def usable_window(model: Model) -> int:
    """The most tokens that both the context window and the cache hold."""
    return model._window


def cache_tokens(model: Model) -> int:
    return model._cache_tokens


def codec_of(model: Model) -> Codec:
    return model._codec


def engine_of(model: Model) -> Engine:
    return model._engine


def generation_job(model: Model, prompt: object, options: Mapping[str, Any], streamed: bool) -> GenerationJob:
    """Checked and encoded, but not submitted."""
    return model._generation(prompt, options, streamed)


def check_same_vocabulary(other: Model, model: Model) -> None:
    check_vocabulary(other._codec, other.info.vocab_size, model._codec, model.info.vocab_size)


def score_many(model: Model, texts: Iterable[tuple[Sequence[int], int]], top: int, cache: bool) -> list[list[Token]]:
    """For each (ids, first), the Tokens of `ids[first:]`, from one batch. A last token needs no room in the window.

    Without `cache` their pages are given back, so that a long run of texts does not grow the cache.
    """
    jobs = [ScoreJob(ids, first, top, model._codec) for ids, first in texts]
    for job in jobs:
        model._check_length(job.end, 0)
        if not cache:
            job.cacheable = 0
    if (failed := model._run_all(jobs, stop_at_failure=True)) and failed.error:
        raise failed.error
    return [job.scores for job in jobs]


def logit_rows(model: Model, ids: Sequence[int], first: int) -> Generator["npt.NDArray[np.float32]", None, None]:
    """The logits that predict `ids[first:]`, a step's worth at a time. Close it if it is not read to its end."""
    job = RowsJob(ids, first, model.info.vocab_size)
    model._check_length(job.end, 0)
    try:
        model._engine.submit([job])
        while True:
            model._engine.wait(lambda: job.done or job.paused)
            if job.error:
                raise job.error
            if (rows := job.rows) is None:
                return
            job.rows = None
            yield rows
    finally:
        model._engine.cancel([job])
