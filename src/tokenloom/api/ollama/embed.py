"""/api/embed, and the older /api/embeddings. As in Ollama, long texts are cut unless the request says otherwise."""

import time
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import PooledReply, Results, ServedModel
from tokenloom.api.vectors import as_numbers, read_kind, texts
from tokenloom.inputs import checks


def embed(served: ServedModel, fields: Fields) -> PooledReply | dict[str, Any]:
    """Its vectors are always normalised. A request with no input only loads the model."""
    started, embedder = time.monotonic() - served.load_seconds, served.pipeline.abilities.embedder()
    name, truncate = (
        fields.get("model", checks.text) or served.name,
        fields.get("truncate", checks.boolean) is not False,
    )
    given, kind = None if fields.get("input") in ("", []) else fields.get("input", texts), read_kind(fields)
    dimensions = fields.get("dimensions", checks.integer, 0) or None
    fields.unsupported("prompt", "", why="/api/embed takes input")
    fields.labels("keep_alive", "options")
    fields.finish()
    if not given:
        return {"model": name, "embeddings": []}
    request = embedder.embedding(given, kind, dimensions, truncate, normalise=True)

    def render(vectors: Results) -> dict[str, Any]:
        seconds = {"total_duration": time.monotonic() - started, "load_duration": served.load_seconds}
        counts = {key: round(1e9 * each) for key, each in seconds.items()} | {"prompt_eval_count": request.tokens}
        return {"model": name, "embeddings": [*map(as_numbers, vectors)], **counts}

    return PooledReply(request, render)


def embed_one(served: ServedModel, fields: Fields) -> PooledReply | dict[str, Any]:
    embedder, text = served.pipeline.abilities.embedder(), fields.get("prompt", checks.text)
    fields.unsupported("input", "", why="/api/embeddings takes prompt, and /api/embed takes input")
    fields.labels("keep_alive", "options")
    fields.finish()
    if not text:
        return {"embedding": []}
    request = embedder.embedding([text], None, None, truncate=True)
    return PooledReply(request, lambda vectors: {"embedding": as_numbers(vectors[0])})
