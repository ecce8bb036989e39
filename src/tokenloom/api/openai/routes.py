"""The paths of OpenAI's API, and /v1/models."""

from functools import partial
from typing import Any

from tokenloom.api.interface import Api, Caller, ModelCard
from tokenloom.api.openai import response_history
from tokenloom.api.openai.chat import ChatReply
from tokenloom.api.openai.completions import CompletionReply
from tokenloom.api.openai.embeddings import embeddings, rerank
from tokenloom.api.openai.errors import error_body
from tokenloom.api.openai.infill import InfillReply
from tokenloom.api.openai.response_store import ResponseStores
from tokenloom.api.openai.responses import ResponseReply
from tokenloom.api.openai.tokens import detokenize, tokenize


def _list_models(caller: Caller) -> dict[str, Any]:
    return {"object": "list", "data": [_describe(card) for card in caller.models.cards()]}


def _describe_model(caller: Caller, name: str) -> dict[str, Any]:
    card = caller.models.card(name)
    return _describe(card) | {"has_chat_template": card.read_codec().template is not None}


def _describe(card: ModelCard) -> dict[str, Any]:
    described = {"id": card.name, "object": "model", "created": card.modified, "owned_by": "tokenloom"}
    described |= {
        "context_length": card.context_length,
        "loaded": card.loaded is not None,
        "capabilities": list(card.capabilities),
    }
    if card.loaded:
        described["has_chat_template"] = card.loaded.info.has_chat_template
        described["defaults"] = card.loaded.options.interactive_defaults
    return described


def openai_api() -> Api:
    stores = ResponseStores()
    return Api(
        claims=lambda path, headers: True,
        posts={
            "/v1/chat/completions": ChatReply,
            "/v1/completions": CompletionReply,
            "/v1/responses": partial(ResponseReply, stores),
            "/v1/embeddings": embeddings,
            **dict.fromkeys(("/v1/rerank", "/v2/rerank"), rerank),
            "/infill": InfillReply,
            "/tokenize": tokenize,
            "/detokenize": detokenize,
        },
        lookups={
            "GET /v1/models": _list_models,
            "GET /v1/models/{name:path}": _describe_model,
            "GET /v1/responses/{id}": partial(response_history.retrieve, stores),
            "DELETE /v1/responses/{id}": partial(response_history.delete, stores),
            "GET /v1/responses/{id}/input_items": partial(response_history.list_input_items, stores),
        },
        unsupported={
            "/v1/images": "Pictures are read, but not made",
            "/v1/audio": "Audio is not supported",
            "/v1/conversations": "Conversations are not supported. Use previous_response_id",
        },
        error_body=error_body,
    )
