"""The paths of Anthropic's API, its token count and its shape of /v1/models."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from tokenloom.api.anthropic.errors import error_body
from tokenloom.api.anthropic.reply import MessageReply
from tokenloom.api.anthropic.request import read_request
from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields
from tokenloom.api.interface import Api, Caller, ModelCard, ServedModel
from tokenloom.inputs import checks

_ONLY_OPENAIS = ("/v1/chat/", "/v1/completions", "/v1/responses")
_PAGE, _LARGEST_PAGE = 20, 1000


def _claims(path: str, headers: Mapping[str, str]) -> bool:
    """Both APIs have /v1/models. Anthropic's clients are known by their header, which a gateway may add to any path."""
    by_header = "anthropic-version" in headers and path.startswith("/v1/") and not path.startswith(_ONLY_OPENAIS)
    return by_header or path.startswith("/v1/messages")


def _count_tokens(served: ServedModel, fields: Fields) -> dict[str, Any]:
    """Counts the prompt that /v1/messages would run, even if it is past the context window."""
    pipeline = served.pipeline
    fields.labels("stream")
    messages, given, _ = read_request(fields, pipeline.codec)
    options = pipeline.options.resolve(given)
    chat = pipeline.encoder.check(messages, options.shown_tools, options.template_args)
    return {
        "input_tokens": len(pipeline.encoder.encode(chat, options.add_special_tokens, options.parse_special_tokens))
    }


def _describe(card: ModelCard) -> dict[str, Any]:
    return {
        **{"type": "model", "id": card.name, "display_name": card.name, "lifecycle": "active"},
        "created_at": datetime.fromtimestamp(card.modified, UTC).isoformat(),
        **{"max_input_tokens": card.context_length, "max_tokens": card.context_length},
    }


def _list_models(caller: Caller) -> dict[str, Any]:
    cards, query = caller.models.cards(), caller.query
    names = [card.name for card in cards]
    given = query.get("limit", str(_PAGE))
    limit = checks.integer("limit", int(given) if given.isdecimal() and len(given) < 10 else given, 1, _LARGEST_PAGE)
    for cursor in ("after_id", "before_id"):
        if cursor in query and query[cursor] not in names:
            raise ApiError(400, f"{cursor} must be the id of a listed model, not {query[cursor]!r:.200}")
    start = names.index(query["after_id"]) + 1 if "after_id" in query else 0
    rest = cards[start : names.index(query["before_id"]) if "before_id" in query else None]
    page = rest[-limit:] if "before_id" in query else rest[:limit]
    first, last = (page[0].name, page[-1].name) if page else (None, None)
    return {"data": [*map(_describe, page)], "has_more": len(rest) > limit, "first_id": first, "last_id": last}


def anthropic_api() -> Api:
    return Api(
        claims=_claims,
        posts={"/v1/messages": MessageReply, "/v1/messages/count_tokens": _count_tokens},
        lookups={
            "GET /v1/models": _list_models,
            "GET /v1/models/{name:path}": lambda caller, name: _describe(caller.models.card(name)),
        },
        unsupported={
            "/v1/messages/batches": "Message batches are not supported: see tokenloom batch",
            "/v1/files": "Files are not supported",
            "/v1/v1/": "Anthropic's clients add /v1 themselves, so leave it out of the base URL",
        },
        error_body=error_body,
    )
