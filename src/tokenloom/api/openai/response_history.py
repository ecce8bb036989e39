"""Finds the stored items that a request continues or refers to, and serves /v1/responses/{id}."""

import json
from collections.abc import Sequence
from typing import Any

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields, a_list, an_object
from tokenloom.api.interface import Caller, new_id, to_json
from tokenloom.api.openai.response_store import ResponseStore, ResponseStores, StoredResponse
from tokenloom.inputs import checks

MAX_RECALLED_BYTES = 64 * 2**20  # of stored items in one request
_ID_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_", "custom_tool_call": "ctc_"}


def _gone(what: str, id: str, field: str | None = None, code: str | None = None) -> ApiError:
    """It is the same for another tenant's id, so that it tells nothing of one."""
    return ApiError(
        404,
        f"{what} with id {id!r:.100} not found. It was not stored, was deleted, made room for newer ones, or is from "
        "before a restart or from another server or key. Send the whole conversation as input",
        field=field,
        code=code,
    )


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or not (item.get("type") or item.get("role") or "id" not in item)


class History:
    """A request's items: the `earlier` ones of the response that it continues, and its `own`, references looked up."""

    def __init__(self, fields: Fields, store: ResponseStore) -> None:
        self._store = store
        self._room = MAX_RECALLED_BYTES
        self.previous: StoredResponse | None = None
        if id := fields.get("previous_response_id", checks.text):
            if not (previous := store.get(id)):
                raise _gone("Previous response", id, "previous_response_id", "previous_response_not_found")
            self.previous = previous
        self.earlier = [self._recall(text) for text in _items_through(self.previous)]
        given = fields.get("input") if self.previous else fields.need("input")
        self.own: list[Any]
        if isinstance(given, str):
            self.own = [{"role": "user", "content": fields.need("input", checks.text)}] if given else []
        else:
            self.own = self._resolved(fields.get("input", _items) or [])

    def _recall(self, text: str) -> dict[str, Any]:
        self._room -= len(text)
        if self._room < 0:
            message = f"The stored items that the request uses are over the limit of {MAX_RECALLED_BYTES:,} bytes"
            raise ApiError(400, message, field="input", code="context_length_exceeded")
        return an_object("An item", json.loads(text))

    def _resolved(self, items: list[Any]) -> list[Any]:
        references = ((index, item) for index, item in enumerate(items) if _is_reference(item))
        ids = {index: Fields(item, f"input[{index}]").need("id", checks.text) for index, item in references}
        found = self._store.items(list(ids.values()))
        for index, id in ids.items():
            if id not in found:
                raise _gone("Item", id, f"input[{index}].id")
        return [self._recall(found[ids[index]]) if index in ids else item for index, item in enumerate(items)]

    def listed(self) -> tuple[list[str], dict[str, str]]:
        """Returns the JSON of the request's own items as `input_items` lists them, and of those given ids, by id."""
        texts, named = [], {}
        for given in self.own:
            item = _in_full(given)
            texts.append(to_json(item))
            if item["id"] != given.get("id"):
                named[item["id"]] = texts[-1]
        return texts, named


def _items(name: str, value: object) -> list[Any]:
    return a_list(name, value) if isinstance(value, list) else checks.refuse(name, value, "a string or a list of items")


def _items_through(response: StoredResponse | None) -> list[str]:
    turns = reversed(list(response.chain() if response else ()))
    return [text for turn in turns for text in (*turn.input, *turn.output)]


def _in_full(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in what an item of the input may leave out, and a listed one may not."""
    item = {"type": "message", "status": "completed"} | {key: each for key, each in given.items() if each is not None}
    if not (item.get("id") and isinstance(item["id"], str)):
        item["id"] = new_id(_ID_PREFIXES.get(item["type"], "item_"))
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        part = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [part | {"text": text}]
    return item


def _stored(stores: ResponseStores, caller: Caller, id: str) -> StoredResponse:
    if not (response := stores.of(caller.tenant).get(id)):
        raise _gone("Response", id)
    return response


def retrieve(stores: ResponseStores, caller: Caller, id: str) -> dict[str, Any]:
    response = _stored(stores, caller, id)
    Fields(dict(caller.query)).unsupported("stream", "false", why="a stream's events are not kept")
    return {**json.loads(response.rest), "output": [json.loads(text) for text in response.output]}


def delete(stores: ResponseStores, caller: Caller, id: str) -> dict[str, Any]:
    if not stores.of(caller.tenant).delete(id):
        raise _gone("Response", id)
    return {"id": id, "object": "response.deleted", "deleted": True}


def _page_size(name: str, value: str) -> int:
    return checks.integer(name, int(value) if value.isdecimal() and len(value) < 9 else value, 1, 100)


def list_input_items(stores: ResponseStores, caller: Caller, id: str) -> dict[str, Any]:
    """Lists a page of all that a response was given, its earlier turns included."""
    response, query = _stored(stores, caller, id), Fields(dict(caller.query))
    items: Sequence[Any] = [json.loads(text) for text in (*_items_through(response.previous), *response.input)]
    if query.get("order", checks.one_of, ("asc", "desc")) != "asc":
        items = items[::-1]
    if after := query.get("after"):
        places = {item["id"]: index for index, item in enumerate(items)}  # the last of a repeated id, so paging ends
        if after not in places:
            query.refuse("after", "is not the id of one of the response's input items")
        items = items[places[after] + 1 :]
    page = items[: query.get("limit", _page_size) or 20]
    ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
    return {"object": "list", "data": page, **ends, "has_more": len(items) > len(page)}
