"""`tokenloom info`."""

from typing import TYPE_CHECKING, Any

from tokenloom.cli.command import command
from tokenloom.cli.flags import JSON, LOAD_FLAGS, MODEL, load_from
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.terminal import write_fields, write_json

if TYPE_CHECKING:
    from tokenloom.results import ModelInfo


def describe_weights(info: "ModelInfo") -> str:
    size = info.group_size
    groups = "" if size is None else ", a scale per row" if size < 0 else f", groups of {size}"
    return f"{format_bytes(info.weight_bytes)}, {info.bits} bits{groups}"


def describe_window(info: "ModelInfo") -> str:
    usable, whole = info.usable_context_length, info.context_length
    limited = "" if usable == whole else f" usable, of {whole}: the cache (--cache-bytes) is the limit"
    return f"{usable} tokens{limited}"


def describe_backend(info: "ModelInfo", with_threads: bool = True) -> str:
    threads = f"{info.threads} thread{'s' if info.threads > 1 else ''}, " if with_threads else ""
    return f"{info.backend} on {info.device}, {info.kernels} kernels, {threads}{info.precision} precision"


def describe_placement(info: "ModelInfo") -> str:
    def part(key: str) -> str:
        return f"layer{'s' if '-' in key else ''} {key}" if key[:1].isdecimal() else key or "all"

    return ", ".join(f"{part(key)} on {device}" for key, device in info.device_map.items())


@command(MODEL, JSON, *LOAD_FLAGS)
def info(as_json: bool, **values: Any) -> None:
    """Show what a model is and how it would run.

    \b
    tokenloom info HuggingFaceTB/SmolLM2-135M-Instruct --bits 4
    """
    with load_from(values) as model:
        facts = model.info
    if as_json:
        write_json(facts)
        return
    write_fields(
        {
            "Family": facts.family,
            "Capabilities": ", ".join(facts.capabilities),
            "Parameters": f"{facts.parameters:,}",
            "Vocabulary": f"{facts.vocab_size} tokens",
            "Context window": describe_window(facts),
            "Chat template": "yes" if facts.has_chat_template else "no",
            "Weights": describe_weights(facts),
            "Cache": f"up to {format_bytes(facts.cache_bytes)}, in {facts.cache_bits} bits",
            "Back end": describe_backend(facts),
            "Placement": describe_placement(facts),
        }
    )
