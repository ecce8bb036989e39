"""GPTQ-triton's `load_quant` and `generate.py`: `python -m tokenloom.compat.gptq_triton --model FOLDER --quant`."""

import argparse
import time
from collections.abc import Sequence

from tokenloom.compat._causal_lm import CausalLM
from tokenloom.compat._devices import DEFAULT_DEVICE, check_device
from tokenloom.compat._script import add_device_flag, reporting_errors, show
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of
from tokenloom.system.terminal import write

__all__ = ["get_llama", "load_quant", "main"]


def load_quant(
    checkpoint: Source, warmup_autotune: bool = True, device: object = DEFAULT_DEVICE, fuse_mlp: bool | None = None
) -> CausalLM:
    """Loads a checkpoint, and warms it up with one step. `fuse_mlp` has no effect: the MLP is always fused."""
    check_device(device)
    print("Loading model ...", flush=True)
    model = CausalLM(checkpoint, device)
    if warmup_autotune:
        print("Warming up autotune cache ...", flush=True)
        model.native.generate([0], max_tokens=1)
    print("Done.", flush=True)
    return model


def get_llama(model: Source) -> CausalLM:
    return CausalLM(model)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tokenloom.compat.gptq_triton", description="Continue a prompt.")
    add = parser.add_argument
    add("--model", required=True, help="a folder or a hub id")
    add("--quant", action="store_true", help="load it with load_quant")
    add("--prompt", default="The quick brown fox", help="the text to continue (default: %(default)s)")
    add("--max-length", type=int, default=2048, help="most new tokens (default: %(default)s)")
    add("--temperature", type=float, default=1.0, help="0 is greedy (default: %(default)s)")
    add("--top-k", type=int, default=0, help="0 is off (default: %(default)s)")
    add("--top-p", type=float, default=0.0, help="0 is greedy (default: %(default)s)")
    add("--repetition-penalty", type=float, default=1.0, help="1 is off (default: %(default)s)")
    add_device_flag(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    with reporting_errors():
        checks.integer("--max-length", args.max_length, 0)
        checks.number("--temperature", args.temperature, 0, 1e30)
        checks.integer("--top-k", args.top_k, 0)
        checks.number("--top-p", args.top_p, 0, 1)
        checks.number("--repetition-penalty", args.repetition_penalty, 1e-29, 1e30)
        if not checks.text("--prompt", args.prompt):
            raise ArgumentError("The prompt is empty. Give some text as --prompt")
        device = check_device(args.device, "--device")
        model = load_quant(args.model, device=device) if args.quant else CausalLM(args.model, device)
        prompt = pipeline_of(model.native).prompt_ids(args.prompt, add_special=False)
        started = time.perf_counter()
        reply = model.stream(
            prompt,
            max_new_tokens=args.max_length,
            do_sample=True,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            repetition_penalty=args.repetition_penalty,
        )
        write(args.prompt)
        tokens = show(reply)
        seconds = time.perf_counter() - started
        write(
            f"\nGeneration took {seconds:.2f} seconds\n"
            f"Total tokens generated: {tokens}\n"
            f"Average generation speed: {tokens / seconds:.2f} tokens per second\n"
        )


if __name__ == "__main__":
    main()
