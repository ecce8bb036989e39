"""`store`, `previous_response_id` and item references, and tools of the kinds that only responses have."""

import openai
import pytest
from support.scripts import call, scripted
from support.server import send

from tokenloom.api.openai.response_store import ResponseStore, StoredResponse

CUT = {"type": "function", "name": "cut", "parameters": {"type": "object", "properties": {}}}


def responses_of(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True).responses


def test_a_stored_conversation_is_the_same_prompt_as_a_whole_one(actor):
    actor.says(f"<think>Hm.</think>Yes.{call('cut')}")
    responses, shared = responses_of(actor), {"model": "any", "tools": [CUT]}
    first = responses.create(**shared, input="One", instructions="Only for the first")
    with responses.stream(**shared, input="Two", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": second.output[-1].call_id, "output": "Done"}
    responses.create(**shared, input=[result], previous_response_id=second.id)

    def whole(item):
        one, two = ({"role": "user", "content": text} for text in ("One", "Two"))
        return [one, *map(item, first.output), two, *map(item, responses.retrieve(second.id).output), result]

    responses.create(**shared, input=whole(lambda item: item), store=False)
    responses.create(**shared, input=whole(lambda item: {"type": "item_reference", "id": item.id}))
    (prompt,) = set(actor.prompts()[2:])
    assert (prompt.count("<think>Hm.</think>Yes."), "Only for the first" in prompt) == (2, False)
    assert responses.retrieve(first.id) == first
    listed = responses.input_items.list(second.id, order="asc", limit=2)
    assert [item.type for item in listed] == ["message", "reasoning", "message", "function_call", "message"]


def assert_gone(responses, response):
    for use in (
        lambda: responses.retrieve(response.id),
        lambda: responses.delete(response.id),
        lambda: responses.input_items.list(response.id),
        lambda: responses.create(model="any", input="Hi", previous_response_id=response.id),
        lambda: responses.create(model="any", input=[{"type": "item_reference", "id": response.output[0].id}]),
    ):
        with pytest.raises(openai.NotFoundError, match="Send the whole conversation"):
            use()


def test_an_id_that_was_not_stored_or_was_deleted_is_gone_and_later_turns_stay_whole(actor):
    actor.says("Yes")
    responses = responses_of(actor)
    assert_gone(responses, responses.create(model="any", input="Hi", store=False))
    first = responses.create(model="any", input="One")
    second = responses.create(model="any", input="Two", previous_response_id=first.id)
    responses.delete(first.id)
    assert_gone(responses, first)
    responses.create(model="any", input="Three", previous_response_id=second.id)
    assert "One" in actor.prompts()[-1]


def test_no_key_sees_anothers_responses_or_prefixes(actor_folder, tmp_path):
    with scripted(actor_folder, tmp_path, "--api-key", "one", "--api-key", "two") as url:
        url.says("Yes")
        replies = [responses_of(url, key).create(model="any", input="Hi there. " * 9) for key in ("one", "two", "one")]
        assert [each.usage.input_tokens_details.cached_tokens > 0 for each in replies] == [False, False, True]
        assert_gone(responses_of(url, "two"), replies[0])
        assert responses_of(url, "one").retrieve(replies[0].id) == replies[0]


def test_the_store_is_bounded_and_drops_what_was_used_longest_ago():
    def put(id, previous=None):
        store.put(StoredResponse(id, previous and store.get(previous), ["x" * 10_000], [], "{}", {}))
        assert store.size <= store.max_bytes

    store = ResponseStore(45_000)
    for id, previous in ("a", None), ("b", None), ("c", None), ("a2", "a"), ("d", None), ("e", None):
        put(id, previous)
    assert [id for id in ("a", "b", "c", "a2", "d", "e") if store.get(id)] == ["a", "a2", "d", "e"]


def test_namespaced_and_free_form_tools_are_called_and_come_back_and_hosted_ones_are_left_out(actor):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "add " /[0-9]+/ "\\n"'}
    tools = [
        {"type": "namespace", "name": "loom", "description": "The loom", "tools": [CUT]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]
    actor.says(said := call("loom.cut") + "\n" + call("patch", input="add 12\n"))
    responses = responses_of(actor)
    events = list(responses.create(model="any", input="Go", tools=tools, stream=True))
    cut, patch = events[-1].response.output
    assert (cut.namespace, cut.name, patch.type, patch.input) == ("loom", "cut", "custom_tool_call", "add 12\n")
    assert "".join(each.delta for each in events if each.type == "response.custom_tool_call_input.delta") == patch.input
    results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "Done"} for each in (cut, patch)]
    responses.create(model="any", input=results, tools=tools, previous_response_id=events[-1].response.id)
    assert said.replace(">\n<tool_call>", "><tool_call>") in actor.prompts()[-1]
    assert ("The loom" in actor.prompts()[0], "web_search" in actor.prompts()[0]) == (True, False)

    actor.says(call("patch", input="remove 12\n"))
    assert "The grammar refuses" in send(actor, "/v1/responses", {"input": "Go", "tools": tools})[2]["error"]["message"]
