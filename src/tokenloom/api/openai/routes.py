"""The paths of OpenAI's API, and /v1/models."""

from typing import Any

from tokenloom.api.interface import Api, ServedModel
from tokenloom.api.openai.chat import ChatReply
from tokenloom.api.openai.completions import CompletionReply
from tokenloom.api.openai.errors import error_body
from tokenloom.api.openai.responses import ResponseReply
from tokenloom.api.openai.tokens import detokenize, tokenize


def _list_models(served: ServedModel) -> dict[str, Any]:
    return {"object": "list", "data": [_describe_model(served, served.name)]}


def _describe_model(served: ServedModel, name: str) -> dict[str, Any]:
    served.check_name(name)
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "tokenloom",
        "context_length": served.pipeline.info.usable_context_length,
        "has_chat_template": served.pipeline.info.has_chat_template,
        "defaults": served.pipeline.options.interactive_defaults,
    }


OPENAI = Api(
    posts={
        "/v1/chat/completions": ChatReply,
        "/v1/completions": CompletionReply,
        "/v1/responses": ResponseReply,
        "/tokenize": tokenize,
        "/detokenize": detokenize,
    },
    gets={"/v1/models": _list_models, "/v1/models/{name:path}": _describe_model},
    unsupported={
        "/v1/embeddings": "Embeddings are not supported",
        "/v1/images": "Images are not supported",
        "/v1/audio": "Audio is not supported",
        "/v1/responses/": "Responses are not stored, and can only be created",
    },
    error_body=error_body,
)
