"""`tokenloom bench`."""

from dataclasses import asdict
from typing import Any

import click

from tokenloom.cli.command import command
from tokenloom.cli.flags import JSON, LOAD_FLAGS, MODEL, flag, load_from
from tokenloom.cli.info import describe_backend, describe_weights
from tokenloom.errors import ArgumentError
from tokenloom.system.terminal import note, write_fields, write_json


@command(
    MODEL,
    flag("--prompt-tokens", click.IntRange(1, 2**24), "N", "Default: 512, or what the window holds."),
    flag("--new-tokens", click.IntRange(1), "N", "Default: 128, or what the window holds."),
    flag("--repeats", click.IntRange(1), "N", "Rounds to take the median of. Default: 3.", default=3),
    JSON,
    *LOAD_FLAGS,
)
def bench(prompt_tokens: int | None, new_tokens: int | None, repeats: int, as_json: bool, **values: Any) -> None:
    """Measure prefill and decode speed.

    \b
    tokenloom bench HuggingFaceTB/SmolLM2-135M-Instruct --bits 4
    """
    from tokenloom.backends.devices import is_gpu
    from tokenloom.evaluate.speed import measure

    if values["draft_model"] is not None:
        raise ArgumentError("bench measures without speculation. Leave out --draft-model")
    with load_from(values) as model:
        info = model.info
        room = max(1, info.usable_context_length - 1)
        note("Measuring...")
        speed = measure(model, prompt_tokens or min(512, room), new_tokens or min(128, room), repeats)
    if as_json:
        write_json(asdict(speed) | {"info": asdict(info)})
        return
    share = ", from several devices"
    if speed.memory_bandwidth:
        memory = f"{info.device}'s memory" if is_gpu(info.device) else "memory"
        share = f", {speed.bandwidth_share:.0%} of the {speed.memory_bandwidth / 1e9:.1f} GB/s measured from {memory}"
    write_fields(
        {
            "Weights": describe_weights(info),
            "Back end": describe_backend(info),
            "Prefill": f"{speed.prefill_rate:.1f} tokens/s over {speed.prompt_tokens} tokens",
            "Decode": f"{speed.decode_rate:.1f} tokens/s over {speed.new_tokens} tokens",
            "Bandwidth": f"decode reads {speed.decode_bandwidth / 1e9:.1f} GB/s{share}",
        }
    )
