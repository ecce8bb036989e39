"""/api/tags, /api/ps and /api/show: the served models, as Ollama describes its own."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import Caller, ModelCard
from tokenloom.checkpoint.ollama import PREFIX
from tokenloom.inputs import checks
from tokenloom.text.codec import Codec
from tokenloom.text.control_tokens import THINKING_MARKERS
from tokenloom.text.infill import can_infill

_NEVER = "2262-01-01T00:00:00Z"  # within the range of a count of nanoseconds


def _tagged(name: str) -> str:
    name = name.removeprefix(PREFIX)
    return name if ":" in name else f"{name}:latest"


def _modified(card: ModelCard) -> str:
    return datetime.fromtimestamp(card.modified, UTC).isoformat()


def _details(card: ModelCard) -> dict[str, Any]:
    scale, unit = (1e9, "B") if card.parameters >= 1e9 else (1e6, "M") if card.parameters >= 1e6 else (1e3, "K")
    return {
        "parent_model": _tagged(card.parent) if card.parent else "",
        **{"format": card.format, "family": card.family, "families": [card.family]},
        "parameter_size": f"{card.parameters / scale:.1f}{unit}",
        "quantization_level": f"{'F' if card.bits >= 16 else 'Q'}{card.bits}",
        "context_length": card.context_length,
    }


def _entry(card: ModelCard) -> dict[str, Any]:
    """Describes a listed model. The digest changes with its files' size and date, and none of them is read for it."""
    digest = hashlib.sha256(ascii((card.name, card.file_bytes, card.modified)).encode()).hexdigest()
    return {"name": _tagged(card.name), "model": _tagged(card.name), "digest": digest, "details": _details(card)}


def list_models(caller: Caller) -> dict[str, Any]:
    cards = caller.models.cards()
    return {"models": [_entry(card) | {"modified_at": _modified(card), "size": card.file_bytes} for card in cards]}


def list_loaded(caller: Caller) -> dict[str, Any]:
    loaded = [(card, card.loaded.info) for card in caller.models.cards() if card.loaded and not card.parent]
    return {
        "models": [
            _entry(card)
            | {"size": info.weight_bytes, "size_vram": 0 if info.device == "cpu" else info.weight_bytes}
            | {"expires_at": _NEVER, "context_length": card.context_length}
            for card, info in loaded
        ]
    }


def _capabilities(card: ModelCard, codec: Codec) -> list[str]:
    if "completion" not in card.capabilities:
        return list(card.capabilities)
    template = codec.template or ""
    has = {
        "tools": bool(codec.tool_template),  # where a template has no place for them, they are written as text
        "insert": can_infill(codec),
        "thinking": any(marker in template for marker in (*THINKING_MARKERS, "<|channel|>")),
    }
    return [*card.capabilities, *(name for name, is_so in has.items() if is_so)]


def show(caller: Caller, fields: Fields) -> dict[str, Any]:
    name = fields.get("model", checks.text) or fields.get("name", checks.text) or ""
    fields.labels("name", "verbose", "system", "template", "options")
    fields.finish()
    card = caller.models.card(name)
    codec = card.read_codec()
    return {
        "template": codec.template or "{{ .Prompt }}",
        **({"system": codec.opening.system} if codec.opening else {}),
        "details": _details(card),
        "model_info": {
            "general.architecture": card.family,
            "general.basename": card.name,
            "general.parameter_count": card.parameters,
            f"{card.family}.context_length": card.context_length,
        },
        "capabilities": _capabilities(card, codec),
        "modified_at": _modified(card),
    }
