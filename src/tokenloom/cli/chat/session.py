"""A chat's state, and getting a reply."""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.chat.history import PLAIN_STOPS, ChatHistory, Turn, plain_prompt, prompt_limit, text_of
from tokenloom.cli.chat.saved import ChatFiles
from tokenloom.cli.views import CANDIDATES, ProbabilityView, ReasoningView, TextView, describe_speed
from tokenloom.errors import ArgumentError
from tokenloom.inputs.pictures import checked_file
from tokenloom.model import Model, pipeline_of
from tokenloom.options import Prompt
from tokenloom.pipeline.cuts import describe_cut
from tokenloom.results import Completion
from tokenloom.streams import Stream
from tokenloom.system.terminal import DIM, YELLOW, input_is_typed, note, takes_escapes, without_echo, write_json
from tokenloom.text.codec import MAX_TOKEN_CHARACTERS


class ChatSession:
    """One chat with a model. `options` holds what the user set: generation options, and `show_probabilities`."""

    def __init__(self, model: Model, source: str, system: str | None, options: dict[str, Any], as_json: bool) -> None:
        self.model = model
        self.source = source
        self.interactive = input_is_typed()
        self.history = ChatHistory()
        self.files = ChatFiles()
        self.attached: list[str] = []  # pictures for the next message
        self._as_json = as_json
        pipeline_of(model).abilities.check_generates()
        self._plain = not model.info.has_chat_template
        self._window = model.info.usable_context_length
        self._limiter = "context window" if self._window == model.info.context_length else "cache"
        self.configure(system, options)

    def configure(self, system: str | None, options: dict[str, Any]) -> None:
        """Sets the system message and the options, or neither if they are refused."""
        if self._plain and options.get("template_args"):
            raise ArgumentError("template-args needs a chat template, and this model has none")
        if options.get("tools"):
            raise ArgumentError("A chat cannot run tools. Use them with tokenloom generate, the server or Python")
        # A request that is closed unread has been checked, and has computed nothing.
        self.model.stream(self._prompt(ChatHistory(system, [], "Hi").messages()), **self._request(options)).close()
        self.options = options
        self.history = replace(self.history, system=system)

    def attach(self, path: Path) -> None:
        """Adds a picture to the next message, unless the model cannot take it."""
        url = checked_file(path)
        self._count(ChatHistory(unanswered="Hi", pictures=(url,)).messages())
        self.attached.append(url)

    def ask(self, question: str) -> None:
        self.history, self.attached = replace(self.history, unanswered=question, pictures=tuple(self.attached)), []
        self._answer(self.history)

    def retry(self) -> None:
        """Asks the last message again. The old reply stays unless there is a new one."""
        before = self.history
        if before.unanswered is not None:
            self._answer(before)
        elif not before.turns:
            raise ArgumentError("There is no message to retry yet")
        else:
            *turns, last = before.turns
            self._answer(
                ChatHistory(before.system, turns, last.question, min(before.dropped, len(turns)), last.pictures)
            )
            fixed = "seed" in self.options or self._request(self.options)["temperature"] == 0
            if fixed and self.history.turns[-1] == last:
                note("The same reply again. To vary it, /set another seed or a higher temperature.", YELLOW)

    def _prompt(self, messages: list[dict[str, str]]) -> Prompt:
        if self._plain and not all(isinstance(message["content"], str) for message in messages):
            raise ArgumentError("Pictures need a chat template, and this model has none")
        return plain_prompt(messages) if self._plain else messages

    def _request(self, options: dict[str, Any]) -> dict[str, Any]:
        request = pipeline_of(self.model).options.interactive_defaults | options
        if request.pop("show_probabilities", False):
            request.setdefault("logprobs", CANDIDATES)
        if self._plain:
            request["stop"] = (*request.get("stop", ()), *PLAIN_STOPS)
            request.setdefault("parse_special_tokens", False)  # the prompt is a string, but one made of messages
        return request

    def _count(self, messages: list[dict[str, str]]) -> float:
        if sum(len(text_of(message)) for message in messages) > MAX_TOKEN_CHARACTERS * self._window:
            return math.inf
        request = self._request(self.options)
        names = "add_special_tokens", "parse_special_tokens", "template_args"
        shaping: dict[str, Any] = {name: request.get(name) for name in names}
        return len(self.model.encode(self._prompt(messages), **shaping))

    def _answer(self, asked: ChatHistory) -> None:
        assert asked.unanswered is not None
        dropped = asked.turns_to_drop(self._count, prompt_limit(self._window, self.options))
        with self.model.stream(self._prompt(asked.messages(dropped)), **self._request(self.options)) as stream:
            if count := dropped - asked.dropped:
                oldest = "turn" if count == 1 else f"{count} turns"
                kept = ", and kept the system message" if asked.system else ""
                note(f"The {self._limiter} is full: dropped the oldest {oldest}{kept}.", YELLOW)
            with _keyboard_stops(stream) if self.interactive else contextlib.nullcontext():
                text, completion, speed = self._show(stream)
                if completion or text:
                    turn = Turn(asked.unanswered, text.rstrip() if self._plain else text, asked.pictures)
                    self.history = ChatHistory(asked.system, [*asked.turns, turn], None, dropped)
        if not completion:
            note(f"Stopped after {speed}." if text else "Stopped before any reply. /retry asks again.", DIM)
            return
        note(describe_speed(completion, cached=True), DIM)
        if completion.cut_by:
            note(f"The reply was cut short: {describe_cut(completion, self.model.info)}.", YELLOW)

    def _view(self) -> TextView | None:
        if self._as_json:
            return None
        if self.options.get("show_probabilities"):
            return ProbabilityView()
        if not takes_escapes(sys.stdout):
            return TextView()
        from tokenloom.cli.chat.live import MarkdownView

        return MarkdownView()

    def _show(self, stream: Stream) -> tuple[str, Completion | None, str]:
        """Shows a reply. Returns its text, its completion unless it was stopped, and its speed by the clock."""
        view, text, completion, times = self._view(), "", None, []
        reasoning = ReasoningView()
        try:
            for piece in stream:
                times.append(time.perf_counter())
                new = piece.text.lstrip() if self._plain and not text else piece.text
                text += new
                completion = piece.completion
                if view:
                    reasoning.add(piece)
                    view.add(new, piece.tokens or ())
        finally:
            if view:
                view.finish()
                reasoning.close()
        if completion and not view:
            write_json(completion)
        speed = f"{len(times)} tokens at {(len(times) - 1) / (times[-1] - times[0]):.1f}/s" if times[1:] else "1 token"
        return text, completion, speed


@contextlib.contextmanager
def _keyboard_stops(stream: Stream) -> Iterator[None]:
    """Makes Ctrl-C close the stream and raise nothing, so that it cannot interrupt drawing or the KV cache's upkeep.

    Other keys wait for the next prompt unseen: their echo would move the cursor under the reply.
    """
    handler = signal.signal(signal.SIGINT, lambda *_: stream.close())
    try:
        with without_echo():
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
