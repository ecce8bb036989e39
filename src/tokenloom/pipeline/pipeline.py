"""The one way to run a loaded model: prepare jobs, run them, and read their results."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from tokenloom.backends.cpu.row_sampler import RowSampler
from tokenloom.chat.conversation import Conversation, Ending, Message, is_chat
from tokenloom.engine.engine import Engine
from tokenloom.engine.insets import Inset
from tokenloom.engine.job import Job
from tokenloom.engine.prefixes import common_length
from tokenloom.errors import ArgumentError, OutOfMemoryError, TokenloomError
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes
from tokenloom.options import OptionReader, ResolvedOptions, choice_seed
from tokenloom.pipeline.abilities import Abilities
from tokenloom.pipeline.decoding import plan_decoding
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.pooling import HiddenJob, PooledRequest
from tokenloom.pipeline.prompts import CheckedPrompt, PromptEncoder
from tokenloom.pipeline.score_rounds import BranchJob, rounds
from tokenloom.pipeline.scoring import Logits, LogitsJob, RowsJob, ScoreJob
from tokenloom.results import ModelInfo
from tokenloom.system import host
from tokenloom.text.codec import Codec
from tokenloom.text.control_tokens import has_channels
from tokenloom.text.infill import Gap
from tokenloom.text.long_text import past_the_window

if TYPE_CHECKING:
    from datetime import datetime

    from tokenloom.grammar.compiler import Compiler

_ONLY_GENERATES = Abilities()
_COUNTING_SECONDS = 2e-6  # between reports of progress, for each job that they count


class Pipeline:
    """What `Model`, the server, batch jobs, the evaluators and compat all call. Any thread may call it.

    A `prepare` method checks a request and returns a job, and `run` takes jobs to their end. A caller that reads jobs
    on the way, or adds more, uses the `engine`'s `submit`, `wait` and `cancel`, and must cancel what it leaves.

    Each named adapter has a pipeline of its own on the same engine, since it may bring a template and defaults.
    """

    def __init__(
        self,
        engine: Engine,
        codec: Codec,
        options: OptionReader,
        end_ids: Set[int],
        info: ModelInfo,
        abilities: Abilities = _ONLY_GENERATES,
    ) -> None:
        self.engine = engine
        self.codec = codec
        self.options = options
        self.end_ids = end_ids
        self.info = info
        self.abilities = abilities
        self.encoder = PromptEncoder(codec, info.vocab_size, abilities.vision)
        self.adapter: int | None = None
        self._adapted: dict[str, Pipeline] = {}

    def add_adapter(self, name: str, codec: Codec, options: OptionReader, end_ids: Set[int]) -> None:
        """Names the next of the back end's adapters."""
        info = replace(self.info, has_chat_template=codec.template is not None)
        index, pooling = len(self._adapted), self.abilities.pooling
        abilities = replace(self.abilities, pooling=pooling and replace(pooling, adapter=index))
        adapted = self._adapted[name] = Pipeline(self.engine, codec, options, end_ids, info, abilities)
        adapted.adapter, adapted._adapted = index, self._adapted

    def close(self) -> None:
        self.engine.close()
        if self.abilities.vision:
            self.abilities.vision.close()

    def with_adapter(self, name: object) -> "Pipeline":
        if name is not None and not self._adapted:
            raise ArgumentError("<opt:adapter_name> names one of the model's adapters, and it was loaded with none")
        return self if name is None else self._adapted[checks.one_of("adapter_name", name, self._adapted)]

    @cached_property
    def grammars(self) -> "Compiler":
        from tokenloom.grammar.compiler import Compiler

        return Compiler(self.codec, self.info.vocab_size, self.end_ids)

    @cached_property
    def _row_sampler(self) -> RowSampler:
        """Jobs use it as they accept a step, and so only the engine's driver does."""
        return RowSampler(self.info.vocab_size)

    def fix_clock(self, now: "datetime | None") -> None:
        """Makes the chat templates see this time instead of the real one, so that a resumed job keeps its prompts."""
        from tokenloom.chat.format import chat_format

        for each in (self, *self._adapted.values()):
            for with_tools in (False, True) if each.info.has_chat_template else ():
                chat_format(each.codec, with_tools).template.now = now

    def prompt_ids(
        self, prompt: CheckedPrompt, add_special: bool | None = None, parse_special: bool | None = None
    ) -> list[int]:
        return self._encoded(prompt, add_special, parse_special)[0]

    def _encoded(
        self, prompt: CheckedPrompt, add_special: bool | None = None, parse_special: bool | None = None
    ) -> tuple[list[int], list[Inset]]:
        """Encodes a prompt, and refuses one that is empty or far past the context window."""
        ids, insets = self.encoder.encode_with_insets(prompt, add_special, parse_special, self.info.context_length)
        if not ids or prompt == "":
            raise ArgumentError("The prompt is empty. Give some text, token ids or messages")
        return ids, insets

    def _fit(self, job: Job, insets: Sequence[Inset]) -> None:
        """Gives a job its adapter and its pictures."""
        job.adapter, job.insets, limits = self.adapter, insets, self.engine.limits
        if not (insets and self.abilities.pictures_are_blocks):
            return
        job.blocks = [inset.span for inset in insets]
        if (longest := max(map(len, job.blocks))) > limits.longest_block:
            raise ArgumentError(f"A picture has {longest} tokens, and the limit is {limits.longest_block}")
        if job.first_wanted < job.blocks[-1].stop - 1:
            raise ArgumentError("This model gives no results for a picture's own tokens. Score a continuation instead")
        needed = min(job.end, limits.window + longest + limits.page_tokens)
        if limits.window and needed > limits.window_pages * limits.page_tokens:
            raise ArgumentError("The cache is too small for this picture. Raise <opt:cache_bytes>")

    def prepare(self, prompt: object, given: Mapping[str, Any], streamed: bool = False) -> Generation:
        """Checks and encodes a request for text, with the generation options `given`."""
        return self.prepare_choices(prompt, given, 1, streamed)[0]

    def prepare_choices(
        self, prompt: object, given: Mapping[str, Any], n: int, streamed: bool = False
    ) -> list[Generation]:
        """Like `prepare`, for `n` independent replies. The prompt is encoded once, and may also be a `Gap`."""
        if (adapted := self.with_adapter(given.get("adapter_name"))) is not self:
            return adapted.prepare_choices(prompt, given, n, streamed)
        self.abilities.check_generates()
        if is_chat(prompt) and given.get("split_reasoning") is None and has_channels(self.codec.template):
            given = {**given, "split_reasoning": True}
        options, info = self.options.resolve(given), self.info
        ids, insets, chat, end_ids = self._encode(prompt, options)
        self._check_length(len(ids), 0 if options.max_tokens == 0 else 1)
        begun = chat.messages[-1].content if chat and chat.is_open else ""
        new_reader, grammar = None, options.output_grammar
        if options.shown_tools or options.split_reasoning or (begun and options.output_grammar):
            from tokenloom.pipeline.reply_plan import plan_reply

            new_reader, grammar = plan_reply(self.codec, options, bool(chat and not chat.is_open), ids, begun)
        constrain = partial(self.grammars.start, grammar) if grammar else None
        window = "cache_bytes" if info.usable_context_length < info.context_length else "context_length"
        jobs, tokens = list[Generation](), array("i", ids)
        for index in range(n):
            own = ResolvedOptions(**vars(options) | {"seed": choice_seed(options.seed, index)}) if index else options
            if reader := new_reader(own.seed) if new_reader else None:
                ends = map(self.codec.token_to_id, reader.ends)
                end_ids = end_ids | {id for id in ends if id is not None and id < info.vocab_size}
            decoding = plan_decoding(own, len(ids), info, end_ids, constrain, lambda: self._row_sampler)
            limited_by = "max_tokens" if decoding.max_tokens == options.max_tokens else window
            jobs.append(Generation(tokens, decoding, own, self.codec, reader, limited_by, streamed))
            self._fit(jobs[-1], insets)
        if chat and self.engine.scheduler.cache.takes_snapshots:
            self._mark_prefixes(jobs, chat, options, ids)
        return jobs

    def prepare_score(self, prompt: object, continuation: object, top: int) -> ScoreJob:
        """Checks and encodes a request to score a continuation, or without one the prompt after its first token."""
        self.abilities.check_generates()
        ids, insets = self._encoded(self.encoder.check(prompt))
        if insets and continuation is None:
            raise ArgumentError("A picture's own tokens have no scores. Give a continuation to score")
        first = 1 if continuation is None else len(ids)
        if isinstance(continuation, str):
            text = checks.text("continuation", continuation)
            ids += self.codec.encode_continuation(text, self.info.vocab_size, self.info.context_length)
        elif continuation is not None:
            ids += checks.token_ids("continuation", continuation, self.info.vocab_size)
        self._check_length(len(ids))
        job = ScoreJob(ids, first, top, self.codec)
        self._fit(job, insets)
        return job

    def prepare_hidden(self, prompt: object, layer: object) -> HiddenJob:
        """Checks a request for hidden states. An encoder's string gets its end token too, as a text to embed does."""
        if not (ports := self.abilities.ports):
            raise ArgumentError("The transformers back end gives no hidden states")
        index, pooling = (
            checks.integer("layer", layer, -len(ports), len(ports) - 1) % len(ports),
            self.abilities.pooling,
        )
        ids, insets = self._encoded(self.encoder.check(prompt))
        ids += self.codec.closing_ids if isinstance(prompt, str) and not self.abilities.generates else []
        self._check_length(len(ids))
        job = HiddenJob(ids, index, ports[index], self.info.vocab_size)
        job.blocks = [range(len(ids))] if pooling and pooling.whole_texts else ()
        self._fit(job, insets)
        return job

    def prepare_logits(self, ids: list[int], first: int = 0) -> LogitsJob:
        """Checks a request for the logits from position `first` on."""
        self.abilities.check_generates()
        self._check_length(len(self.prompt_ids(ids)))
        size = 4 * (len(ids) - first) * self.info.vocab_size
        if size > 2**28 and size > (available := host.available_memory()):
            raise OutOfMemoryError(
                f"These logits would take {format_bytes(size)}, but only {format_bytes(available)} is available. "
                "Use score, which keeps only what is asked for"
            )
        return LogitsJob(ids, first, self.info.vocab_size)

    @contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Submits the jobs, and cancels those that are not done when the block ends.

        It is for event loops: Ctrl-C can land inside a context manager's own code, and leave the jobs behind.
        """
        try:
            self.engine.submit(jobs)
            yield
        finally:
            self.engine.cancel(jobs)

    def run(self, jobs: Sequence[Job]) -> None:
        """Runs the jobs to their end. The first failure stops them all, and is raised."""
        if (failed := self.try_all(jobs, stop_at_failure=True)) and failed.error:
            raise failed.error

    def run_pooled(self, request: PooledRequest, progress: Callable[[int], object]) -> Logits:
        """Returns the results, [texts, width]. `progress` is told how many texts are done."""
        import numpy as np

        results, done = np.empty((len(request.texts), request.width), np.float32), 0
        progress(0)
        for jobs in request.rounds():
            self.run(jobs)
            results[done : done + len(jobs)] = [job.result for job in jobs]
            progress(done := done + len(jobs))
        return results

    def try_all(
        self, jobs: Sequence[Job], stop_at_failure: bool, progress: Callable[[int], object] | None = None
    ) -> Job | None:
        """Runs the jobs, and returns the first that failed. `progress` is told, on this thread, how many are done."""
        pending, failures = deque(jobs), list[Job]()
        done, told, due = 0, 0, 0.0
        for job in jobs:
            job.failures = failures

        def finished() -> bool:
            while pending and pending[0].done:
                pending.popleft()
            return not pending or (stop_at_failure and bool(failures))

        def has_news() -> bool:
            nonlocal done, due
            if time.monotonic() > due:
                done, due = sum(job.done for job in jobs), time.monotonic() + _COUNTING_SECONDS * len(jobs)
            return finished() or done > told

        try:
            self.engine.submit(jobs)
            while True:
                self.engine.wait(has_news if progress else finished, jobs)
                if finished() or not progress:
                    return failures[0] if failures else None
                progress(told := done)
        finally:
            self.engine.cancel(jobs)

    def run_scores(self, jobs: Sequence[ScoreJob]) -> Iterator[list[int]]:
        """Runs the jobs, and yields the indices of those that each round has done. A shared prompt is computed once."""
        for groups in rounds(jobs, self.engine.limits):
            members = [[jobs[index] for index in group] for group in groups]
            self.run([BranchJob(each, self._row_sampler) if len(each) > 1 else each[0] for each in members])
            self.run([job for each in members for job in each if not job.done])
            yield [index for group in groups for index in group]

    def prepare_ids_score(self, ids: Sequence[int], first: int, top: int) -> ScoreJob:
        """Checks a request to score `ids[first:]`. A last token needs no room in the window."""
        self.abilities.check_generates()
        self._check_length(len(ids) - 1)
        return ScoreJob(ids, first, top, self.codec)

    def logit_rows(self, ids: Sequence[int], first: int) -> Generator[Logits, None, None]:
        """Yields the logits that predict `ids[first:]`, a step's worth at a time. Close it if it is not read whole."""
        self.abilities.check_generates()
        job = RowsJob(ids, first, self.info.vocab_size)
        self._check_length(job.end)
        try:
            self.engine.submit([job])
            while True:
                self.engine.wait(lambda: job.done or job.paused, [job])
                if job.error:
                    raise job.error
                if (rows := job.rows) is None:
                    return
                job.rows = None
                yield rows
        finally:
            self.engine.cancel([job])

    def _encode(
        self, prompt: object, options: ResolvedOptions
    ) -> tuple[list[int], list[Inset], Conversation | None, Set[int]]:
        """Returns a prompt's ids and insets, its conversation if it is one, and the tokens that end its reply."""
        info, add, parse = self.info, options.add_special_tokens, options.parse_special_tokens
        if options.suffix is not None:
            if not isinstance(prompt, str):
                raise ArgumentError("<opt:suffix> needs a string as the prompt: the text before the gap")
            self.encoder.check(prompt, options.shown_tools, options.template_args)
            prompt = Gap(prompt, options.suffix)
        if isinstance(prompt, Gap):
            ids, ends = prompt.encode(self.codec, info.vocab_size, info.context_length, add is not False, bool(parse))
            return ids, [], None, self.end_ids | ends
        if is_chat(prompt) and len(prompt) > info.context_length:
            raise past_the_window(f"at least {len(prompt)}", info.context_length)
        checked = self.encoder.check(prompt, options.shown_tools, options.template_args)
        return (
            *self._encoded(checked, add, parse),
            checked if isinstance(checked, Conversation) else None,
            self.end_ids,
        )

    def _mark_prefixes(self, jobs: Sequence[Job], chat: Conversation, options: ResolvedOptions, ids: list[int]) -> None:
        """Tells the jobs how many `ids` the next turn is sure to start with, and how many another chat may.

        The next turn's template may drop the generation prompt, or a part of it like `<think>`.
        """

        def shared_with(other: Conversation) -> int | None:
            with suppress(TokenloomError):  # a template may insist on its generation prompt
                theirs = self.prompt_ids(other, options.add_special_tokens, options.parse_special_tokens)
                return common_length(theirs, ids[:-1])
            return None

        reusable, opening = shared_with(replace(chat, ending=Ending.CLOSED)), None
        if self.engine.disk and self.engine.limits.states:
            system = takewhile(lambda message: message.role in ("system", "developer"), chat.messages)
            opening = shared_with(replace(chat, messages=(*system, Message("user", "~")), ending=Ending.NEW_TURN))
        for job in jobs:
            job.reusable_prefix, job.opening = job.reusable_prefix if reusable is None else reusable, opening or 0

    def _check_length(self, tokens: int, room: int = 0) -> None:
        if tokens + room <= (usable := self.info.usable_context_length):
            return
        reply = ", which leaves no room for a reply" if tokens <= usable else ""
        if tokens + room > self.info.context_length:
            raise past_the_window(tokens, self.info.context_length, reply)
        raise ArgumentError(
            f"The prompt has {tokens} tokens and the cache holds {usable}{reply}. "
            "Shorten it, or raise <opt:cache_bytes>",
            code="context_length_exceeded",
        )
