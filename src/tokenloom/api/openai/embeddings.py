"""/v1/embeddings, and /v1/rerank, which has Cohere's shape."""

import base64
from array import array
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import PooledReply, Results, ServedModel, new_id
from tokenloom.api.vectors import a_batch, as_numbers, read_kind, texts
from tokenloom.inputs import checks


def _base64(vector: "array[float]") -> str:
    return base64.b64encode(vector.tobytes()).decode()


def embeddings(served: ServedModel, fields: Fields) -> PooledReply:
    embedder, given, kind = served.pipeline.abilities.embedder(), fields.need("input", texts), read_kind(fields)
    spell = _base64 if fields.get("encoding_format", checks.one_of, ("float", "base64")) == "base64" else as_numbers
    dimensions, truncate = fields.get("dimensions", checks.integer, 1, embedder.width), fields.flag("truncate")
    fields.unsupported("truncate_prompt_tokens", why="use truncate")
    fields.labels("user")
    fields.finish()
    request = embedder.embedding(given, kind, dimensions, truncate)

    def render(vectors: Results) -> dict[str, Any]:
        data = [{"object": "embedding", "index": at, "embedding": spell(each)} for at, each in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), request.tokens)
        return {"object": "list", "data": data, "model": served.name, "usage": usage}

    return PooledReply(request, render)


def _documents(name: str, value: object) -> list[str]:
    listed = (each["text"] if isinstance(each, dict) and "text" in each else each for each in a_batch(name, value))
    return [checks.text(f"{name}[{index}]", each) for index, each in enumerate(listed)]


def rerank(served: ServedModel, fields: Fields) -> PooledReply:
    reranker, query = served.pipeline.abilities.reranker(), fields.need("query", checks.text)
    documents, most = fields.need("documents", _documents), fields.get("max_tokens_per_doc", checks.integer, 1)
    count, echoes = fields.any_of(("top_n", "top_k"), checks.integer, 1), fields.flag("return_documents")
    truncate = fields.flag("truncate") or most is not None
    fields.unsupported("rank_fields", [], ["text"], why="a document is one text")
    fields.unsupported("max_chunks_per_doc", 1, why="a document is scored whole")
    fields.labels("priority", "user")
    fields.finish()
    request = reranker.reranking(query, documents, truncate, most)

    def render(rows: Results) -> dict[str, Any]:
        scores = as_numbers([row[0] for row in rows])
        results = [
            {"index": at, "relevance_score": scores[at]} | ({"document": {"text": documents[at]}} if echoes else {})
            for at in sorted(range(len(scores)), key=lambda at: -scores[at])[:count]
        ]
        return {
            "id": new_id("rerank-"),
            "model": served.name,
            "results": results,
            "usage": {"total_tokens": request.tokens},
        }

    return PooledReply(request, render)
