"""`tokenloom bench`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from tokenloom.cli.flags import AsJson, LoadFlags, with_flag_groups
from tokenloom.cli.info import describe_runner, describe_weights
from tokenloom.cli.terminal import note, write_fields, write_json


@with_flag_groups
def bench(
    source: LoadFlags,
    prompt_tokens: Annotated[int | None, Option(min=1, max=2**24, help="512, or what the window holds.")] = None,
    new_tokens: Annotated[int | None, Option(min=1, help="128, or what the window holds.")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed rounds; the median is shown.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode speed.

    Try: tokenloom bench HuggingFaceTB/SmolLM2-135M-Instruct --bits 4
    """
    from tokenloom.speed import measure

    with source.load() as model:
        info = model.info
        room = max(1, info.context_length - 1)
        note("Measuring...")
        speed = measure(model, prompt_tokens or min(512, room), new_tokens or min(128, room), repeats)
    if as_json:
        write_json(asdict(speed) | {"info": asdict(info)})
        return
    write_fields(
        {
            "Weights": describe_weights(info),
            "Back end": describe_runner(info),
            "Prefill": f"{speed.prefill_rate:.1f} tokens/s over {speed.prompt_tokens} tokens",
            "Decode": f"{speed.decode_rate:.1f} tokens/s over {speed.new_tokens} tokens",
            "Bandwidth": f"decode reads {speed.decode_bandwidth / 1e9:.1f} GB/s, {speed.bandwidth_share:.0%} of the "
            f"{speed.memory_bandwidth / 1e9:.1f} GB/s measured from memory",
        }
    )
