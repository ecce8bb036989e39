"""Rewrites of a conversation that keep all of its text, for a template that would refuse it or drop some.

What each does depends only on roles, ids and which texts are blank, so it can be tried on an outline first.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TypeAlias

from tokenloom.chat.call_layout import HERMES, CallLayout, Style
from tokenloom.chat.call_text import as_json, call_id
from tokenloom.chat.conversation import SYSTEM_ROLES, Call, Conversation, Message

Messages: TypeAlias = Sequence[Message]
Repair: TypeAlias = Callable[[Messages], Messages]

# Where a template leaves out tools, calls or results, they are written as plain text.
_OFFER = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, like this:
{example}
{results}If you need no function, just answer."""
_EXAMPLE = Call.from_text("the function's name", as_json({"an argument's name": "its value"}), None)


def _result_as_text(result: Message) -> str:
    return f"<tool_response>\n{result.content}\n</tool_response>"


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text and text.strip())


def _merged(messages: Messages) -> Message:
    """Joins messages into one, with the role and calls of the last."""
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
    """Yields each message, with the tool results that follow it if it has calls."""
    at = 0
    while at < len(messages):
        end = at + 1
        while messages[at].calls and end < len(messages) and messages[end].role == "tool":
            end += 1
        yield messages[at], list(messages[at + 1 : end])
        at = end


def _answered(calls: Sequence[Call], results: Messages) -> list[int]:
    """Returns the index of each result's call, matched by id or else by order."""
    ids = [call.id for call in calls]
    by_id = {id: index for index, id in enumerate(ids) if id} if len(set(ids)) == len(ids) else {}
    return [by_id.get(result.call_id or "", min(at, len(calls) - 1)) for at, result in enumerate(results)]


def merge_system_messages(messages: Messages) -> Messages:
    count = _leading_system(messages)
    return [replace(_merged(messages[:count]), role=messages[0].role), *messages[count:]] if count > 1 else messages


def later_system_as_user(messages: Messages) -> Messages:
    """Makes a later system message a user's, in place: it may speak of what follows, and the prefix stays cached."""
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


def ids_from_names(messages: Messages, counts_on: bool) -> Messages:
    """Gives calls and results Kimi's ids, `functions.name:0`. Each turn counts from 0, unless `counts_on`."""
    renamed: list[Message] = []
    count = 0
    for message, results in _rounds(messages):
        calls = tuple(replace(call, id=f"functions.{call.name}:{at}") for at, call in enumerate(message.calls, count))
        renamed.append(replace(message, calls=calls) if calls else message)
        answered = _answered(message.calls, results)
        renamed += [replace(result, call_id=calls[at].id) for result, at in zip(results, answered, strict=True)]
        count += len(calls) * counts_on
    return renamed


def results_in_call_order(messages: Messages) -> Messages:
    """Sorts results by their calls, for a template that shows no ids to tell which call each answers."""
    ordered: list[Message] = []
    for message, results in _rounds(messages):
        answered = _answered(message.calls, results)
        ordered += [message, *(results[at] for at in sorted(range(len(results)), key=answered.__getitem__))]
    return ordered


def arguments_as_objects(messages: Messages) -> Messages:
    """Wraps arguments that are no JSON object, such as those of a cut-off call, as the one value of an object."""

    def whole(call: Call) -> Call:
        arguments = {"unparsed": call.text}
        return replace(call, text=as_json(arguments), arguments=arguments) if call.arguments is None else call

    return [replace(each, calls=tuple(map(whole, each.calls))) if each.calls else each for each in messages]


def stray_results_as_text(messages: Messages) -> Messages:
    """Turns a result that follows no call into a user's message."""
    return [
        each
        for message, results in _rounds(messages)
        for each in (Message("user", _result_as_text(message)) if message.role == "tool" else message, *results)
    ]


def calls_as_text(messages: Messages) -> Messages:
    """Writes calls and results in Hermes's way. Results share a turn with a user's next message, so roles alternate."""
    written: list[Message] = []
    after_result = False
    for message in results_in_call_order(messages):
        is_result = message.role == "tool"
        if message.calls:
            texts = [message.content, HERMES.write(message.calls)]
            message = replace(message, content="\n".join(filter(None, texts)), calls=())
        if is_result:
            message = Message("user", _result_as_text(message))
        if after_result and message.role == "user":
            message = replace(message, content=f"{written.pop().content}\n{message.content}")
        written.append(message)
        after_result = is_result
    return written


def calls_in_content(messages: Messages, layout: CallLayout) -> Messages:
    """Writes calls in the model's own layout, for a template that has a place for their results only."""
    messages = results_in_call_order(arguments_as_objects(messages) if layout.style is Style.PYTHON else messages)
    return [
        replace(each, content=each.content + layout.write(each.calls), calls=()) if each.calls else each
        for each in messages
    ]


def tools_as_text(conversation: Conversation, layout: CallLayout) -> Conversation:
    """Lists the tools in the system message, and writes calls as text."""
    results = "Its result will come back in <tool_response> tags. " if layout is HERMES else ""
    tools = "\n".join(map(as_json, conversation.tools))
    offer = _OFFER.format(tools=tools, example=layout.write([_EXAMPLE]), results=results)
    first, *rest = conversation.messages
    if first.role in SYSTEM_ROLES:
        messages = [replace(first, content=f"{first.content}\n\n{offer}"), *rest]
    else:
        messages = [Message("system", offer), first, *rest]
    written = calls_as_text(messages) if layout is HERMES else calls_in_content(messages, layout)
    return replace(conversation, messages=tuple(written), tools=())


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
    """Splits a message with several calls into one message for each, followed by that call's result."""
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


def text_apart_from_calls(messages: Messages) -> list[Message]:
    apart = []
    for message in messages:
        if message.calls and message.content.strip():
            apart += [replace(message, calls=()), Message("assistant", calls=message.calls)]
        else:
            apart.append(message)
    return apart


def past_text_apart_from_calls(messages: Messages) -> Messages:
    """Splits text from calls before the last answer only, where gpt-oss's template drops it as thinking."""
    end = max((at for at, each in enumerate(messages) if each.role == "assistant" and not each.calls), default=0)
    return [*text_apart_from_calls(messages[:end]), *messages[end:]]


def reasoning_into_text(messages: Messages) -> Messages:
    """Joins reasoning to content, for a template with one place for all that is said before a call."""
    return [
        replace(each, content=_paragraphs(each.reasoning, each.content), reasoning=None)
        if each.calls and each.content and each.reasoning
        else each
        for each in messages
    ]


def splice_text_before_calls(messages: Messages) -> Messages:
    """Has text put before its calls after rendering. A turn of its own would teach the model to stop before calls."""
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
    """Writes all the messages as one transcript, for a template that shows only one message."""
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
