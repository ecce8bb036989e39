"""A chat's messages so far, and the prompt that they make."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PLAIN_STOPS = ("\nHuman:", "\nAssistant:")
REPLY_ROOM = 1024  # the most tokens kept free for a reply that has no `max_tokens`


class Turn(NamedTuple):
    question: str
    answer: str
    pictures: tuple[str, ...] = ()  # data URLs, which come before the question


def _content(text: str, pictures: tuple[str, ...]) -> object:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in pictures]
    return [*parts, {"type": "text", "text": text}] if parts else text


def text_of(message: Mapping[str, Any]) -> str:
    return str(content if isinstance(content := message["content"], str) else content[-1]["text"])


@dataclass(frozen=True)
class ChatHistory:
    """A chat's messages. It is immutable, so that a command or reply that fails has changed nothing.

    `unanswered` and `pictures` are a last message that got no reply. The model no longer sees `dropped` first turns.
    """

    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    unanswered: str | None = None
    dropped: int = 0
    pictures: tuple[str, ...] = ()

    def messages(self, first_turn: int = 0) -> list[dict[str, Any]]:
        said: list[tuple[str, object]] = [] if self.system is None else [("system", self.system)]
        for turn in self.turns[first_turn:]:
            said += [("user", _content(turn.question, turn.pictures)), ("assistant", turn.answer)]
        if self.unanswered is not None:
            said.append(("user", _content(self.unanswered, self.pictures)))
        return [{"role": role, "content": content} for role, content in said]

    def turns_to_drop(self, count: Callable[[list[dict[str, str]]], float], limit: int) -> int:
        """Counts the oldest turns to leave out for a prompt of at most `limit` tokens: all, if none would fit.

        Dropping a turn spoils the cache after the system message, so a quarter of the room is cleared at once.
        """
        if count(self.messages(self.dropped)) <= limit:
            return self.dropped
        return bisect_left(
            range(len(self.turns)), True, self.dropped, key=lambda first: count(self.messages(first)) <= limit * 3 // 4
        )


def prompt_limit(window: int, options: Mapping[str, Any]) -> int:
    """Returns how long a chat's prompt may grow, so that `window` has room for a reply with these options."""
    wanted: int = options.get("max_tokens", min(window // 4, REPLY_ROOM))
    least: int = options.get("min_tokens", 0)
    return window - max(1, min(wanted, window // 2), least)


def plain_prompt(messages: list[dict[str, str]]) -> str:
    """Writes messages as a Human/Assistant transcript, for a model with no chat template."""
    forms = {"system": "{}\n\n", "user": "Human: {}\n", "assistant": "Assistant: {}\n"}
    return "".join(forms[message["role"]].format(message["content"]) for message in messages) + "Assistant:"
