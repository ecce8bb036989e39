"""What the routes that embed and rerank share."""

from collections.abc import Sequence

from tokenloom.api.fields import Fields
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks

MAX_TEXTS = 2048  # in one request, as at OpenAI
_KINDS = {"search_query": "query", "search_document": "document", "passage": "document"}


def a_batch(name: str, value: object) -> list[object]:
    if not isinstance(value, list):
        checks.refuse(name, value, "a list")
    if not 0 < len(value) <= MAX_TEXTS:
        raise ArgumentError(f"{name} has {len(value)} texts, and must have from 1 to {MAX_TEXTS}")
    return value


def texts(name: str, value: object) -> list[str]:
    """Reads one text or several. Token ids are refused: clients make them with OpenAI's vocabulary, not the model's."""
    if isinstance(value, list) and any(type(each) in (int, list) for each in value[:1]):
        raise ArgumentError(
            f"{name} must be text, not token ids, which would be another vocabulary's. In LangChain, give "
            "OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    listed = a_batch(name, value) if isinstance(value, list) else [checks.text(name, value)]
    return [checks.text(f"{name}[{index}]", each) for index, each in enumerate(listed)]


def read_kind(fields: Fields) -> str | None:
    """Reads `kind`, or other servers' names for it."""
    return fields.any_of(
        ("kind", "input_type", "prompt_name"), lambda name, each: _KINDS.get(checks.text(name, each), each)
    )


def as_numbers(values: Sequence[float]) -> list[float]:
    """Nine digits give back a float32's bits."""
    return [float(f"{value:.9g}") for value in values]
