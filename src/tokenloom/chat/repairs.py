"""Rewrites of a conversation that keep all of its text, for a template that would refuse it or drop some.

What each does depends only on roles, ids and which texts are blank, so it can be tried on an outline first.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TypeAlias

from tokenloom.chat.conversation import SYSTEM_ROLES, Call, Message
from tokenloom.chat.described import call_as_text, result_as_text
from tokenloom.chat.ids import call_id
from tokenloom.chat.json_text import as_json

Messages: TypeAlias = Sequence[Message]
Repair: TypeAlias = Callable[[Messages], Messages]


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text and text.strip())


def _merged(messages: Messages) -> Message:
    """One message, with the role and calls of the last."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[-1],
        content=_paragraphs(*(message.content for message in messages)),
        reasoning=_paragraphs(*(message.reasoning for message in messages)) or None,
        part_fields={key: value for message in messages for key, value in message.part_fields.items()},
    )


def _leading_system(messages: Messages) -> int:
    return sum(1 for _ in takewhile(lambda message: message.role in SYSTEM_ROLES, messages))


def _rounds(messages: Messages) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    at = 0
    while at < len(messages):
        end = at + 1
        while messages[at].calls and end < len(messages) and messages[end].role == "tool":
            end += 1
        yield messages[at], list(messages[at + 1 : end])
        at = end


def _answered(calls: Sequence[Call], results: Messages) -> list[int]:
    """For each result, the index of its call: by id, or else by order."""
    ids = [call.id for call in calls]
    by_id = {id: index for index, id in enumerate(ids) if id} if len(set(ids)) == len(ids) else {}
    return [by_id.get(result.call_id or "", min(at, len(calls) - 1)) for at, result in enumerate(results)]


def merge_system_messages(messages: Messages) -> Messages:
    count = _leading_system(messages)
    return [replace(_merged(messages[:count]), role=messages[0].role), *messages[count:]] if count > 1 else messages


def later_system_as_user(messages: Messages) -> Messages:
    """It stays in its place: it may speak of what follows, and the prompt before it stays cached."""
    count = _leading_system(messages)
    later = [replace(each, role="user") if each.role in SYSTEM_ROLES else each for each in messages[count:]]
    return [*messages[:count], *later]


def system_into_user(messages: Messages) -> Messages:
    if not (count := _leading_system(messages)):
        return messages
    count += count < len(messages) and messages[count].role == "user"
    return [replace(_merged(messages[:count]), role="user"), *messages[count:]]


def link_results(messages: Messages) -> Messages:
    """Gives each call an id, and each result the id and name of its call."""
    linked: list[Message] = []
    for message, results in _rounds(messages):
        calls = tuple(replace(call, id=call.id or call_id(len(linked), at)) for at, call in enumerate(message.calls))
        linked.append(replace(message, calls=calls) if calls else message)
        for result, at in zip(results, _answered(message.calls, results), strict=True):
            linked.append(replace(result, call_id=result.call_id or calls[at].id, name=result.name or calls[at].name))
    return linked


def results_in_call_order(messages: Messages) -> Messages:
    """Without their ids, only their order says which call they answer."""
    ordered: list[Message] = []
    for message, results in _rounds(messages):
        answered = _answered(message.calls, results)
        ordered += [message, *(results[at] for at in sorted(range(len(results)), key=answered.__getitem__))]
    return ordered


def arguments_as_objects(messages: Messages) -> Messages:
    """Arguments that are no JSON object, as those of a call that was cut off, become the one value of an object."""

    def whole(call: Call) -> Call:
        arguments = {"unparsed": call.text}
        return replace(call, text=as_json(arguments), arguments=arguments) if call.arguments is None else call

    return [replace(each, calls=tuple(map(whole, each.calls))) if each.calls else each for each in messages]


def stray_results_as_text(messages: Messages) -> Messages:
    """A result that follows no call becomes a user's message."""
    return [
        each
        for message, results in _rounds(messages)
        for each in (Message("user", result_as_text(message)) if message.role == "tool" else message, *results)
    ]


def calls_as_text(messages: Messages) -> Messages:
    """Results and a user's message after them share a turn, since many templates insist that roles alternate."""
    written: list[Message] = []
    after_result = False
    for message in results_in_call_order(messages):
        is_result = message.role == "tool"
        if message.calls:
            texts = [message.content, *map(call_as_text, message.calls)]
            message = replace(message, content="\n".join(filter(None, texts)), calls=())
        if is_result:
            message = Message("user", result_as_text(message))
        if after_result and message.role == "user":
            message = replace(message, content=f"{written.pop().content}\n{message.content}")
        written.append(message)
        after_result = is_result
    return written


def merge_neighbours(messages: Messages) -> Messages:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last.role == message.role and message.role in ("user", "assistant") and not last.calls:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def one_call_per_message(messages: Messages) -> Messages:
    """Each is followed by its own result."""
    split: list[Message] = []
    for message, results in _rounds(messages):
        if len(message.calls) < 2:
            split += [message, *results]
            continue
        rounds = [[Message("assistant", calls=(call,))] for call in message.calls]
        rounds[0] = [replace(message, calls=message.calls[:1])]
        for result, at in zip(results, _answered(message.calls, results), strict=True):
            rounds[at].append(result)
        split += [each for round in rounds for each in round]
    return split


def _apart_from_calls(messages: Messages) -> list[Message]:
    apart = []
    for message in messages:
        if message.calls and message.content.strip():
            apart += [replace(message, calls=()), Message("assistant", calls=message.calls)]
        else:
            apart.append(message)
    return apart


def past_text_apart_from_calls(messages: Messages) -> Messages:
    """Only before the last answer: gpt-oss's template takes text beside a call for thinking, and drops it there."""
    end = max((at for at, each in enumerate(messages) if each.role == "assistant" and not each.calls), default=0)
    return [*_apart_from_calls(messages[:end]), *messages[end:]]


def text_apart_from_calls(messages: Messages) -> Messages:
    return _apart_from_calls(messages)


def reasoning_into_text(messages: Messages) -> Messages:
    """For a template with one place for all that is said before a call."""
    return [
        replace(each, content=_paragraphs(each.reasoning, each.content), reasoning=None)
        if each.calls and each.content and each.reasoning
        else each
        for each in messages
    ]


def splice_text_before_calls(messages: Messages) -> Messages:
    """Better than a turn of its own, from which the model would learn to stop before it calls."""
    return [replace(each, spliced=True) if each.calls and each.content.strip() else each for each in messages]


def fill_in_turns(messages: Messages) -> Messages:
    """Adds blank turns, so that the user speaks first and the two alternate. Calls and results count as neither."""
    filled: list[Message] = []
    asked = False
    for message in messages:
        if message.role == ("user" if asked else "assistant"):
            filled.append(Message("assistant" if asked else "user"))
        if message.role in ("user", "assistant"):
            asked = message.role == "user" or bool(message.calls)
        filled.append(message)
    return filled if any(each.role == "user" for each in filled) else [*filled, Message("user")]


def pad_blank_turns(messages: Messages) -> Messages:
    return [each if each.content or each.calls else replace(each, content=" ") for each in messages]


def as_one_message(messages: Messages) -> Messages:
    """A transcript, for a template that shows only one message."""
    if len(messages) == 1:
        return messages
    labelled = [replace(each, content=f"{each.role.capitalize()}: {each.content}") for each in calls_as_text(messages)]
    return [Message("user", _merged(labelled).content, part_fields=_merged(labelled).part_fields)]


# From the one that changes least of what the model was trained on to the one that changes most.
BY_PREFERENCE: tuple[Repair, ...] = (
    *(link_results, arguments_as_objects, merge_system_messages, later_system_as_user, one_call_per_message),
    *(reasoning_into_text, splice_text_before_calls, past_text_apart_from_calls, stray_results_as_text),
    *(merge_neighbours, fill_in_turns, pad_blank_turns, system_into_user, text_apart_from_calls, calls_as_text),
    as_one_message,
)
# Each before those that mend what it may cause.
_IN_ORDER: tuple[Repair, ...] = (
    *(merge_system_messages, later_system_as_user, link_results, stray_results_as_text, calls_as_text),
    *(arguments_as_objects, system_into_user, as_one_message, merge_neighbours, one_call_per_message),
    *(past_text_apart_from_calls, text_apart_from_calls, reasoning_into_text, splice_text_before_calls),
    *(fill_in_turns, pad_blank_turns),
)


def repaired(messages: Messages, repairs: Collection[Repair]) -> tuple[Message, ...]:
    for repair in _IN_ORDER:
        if repair in repairs:
            messages = repair(messages)
    return tuple(messages)
