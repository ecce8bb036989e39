"""BELLE's `bloom_inference.py`: `python -m tokenloom.compat.belle MODEL --load FILE`."""

import argparse
import warnings
from collections.abc import Sequence

from tokenloom.compat._causal_lm import CausalLM
from tokenloom.compat._devices import DEFAULT_DEVICE, check_device
from tokenloom.compat._script import add_device_flag, reporting_errors, show
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of
from tokenloom.system.terminal import note, write

__all__ = ["DEV", "get_bloom", "load_quant", "main"]

DEV = DEFAULT_DEVICE
_UNSTATED_BITS, _UNSTATED_GROUP = 16, -1


def get_bloom(model: Source) -> CausalLM:
    return CausalLM(model)


def load_quant(
    model: Source, checkpoint: Source, wbits: int = _UNSTATED_BITS, groupsize: int = _UNSTATED_GROUP
) -> CausalLM:
    """Loads quantised weights from `checkpoint`. `wbits` and `groupsize`, if given, must agree with that file."""
    return _load_quant(model, checkpoint, wbits, groupsize, DEFAULT_DEVICE)


def _load_quant(model: Source, checkpoint: Source, wbits: int, groupsize: int, device: str) -> CausalLM:
    print("Loading model ...", flush=True)
    loaded = CausalLM(
        model,
        device,
        weights_file=checkpoint,
        bits=None if wbits == _UNSTATED_BITS else wbits,
        group_size=None if groupsize == _UNSTATED_GROUP else groupsize,
    )
    print("Done.", flush=True)
    return loaded


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tokenloom.compat.belle", description="Answer each line typed.")
    add = parser.add_argument
    add("model", help="a folder or a hub id, for the config and tokenizer, and without --load the weights")
    add("--wbits", type=int, default=_UNSTATED_BITS, choices=[2, 3, 4, 8, 16], help="checked against --load's file")
    add("--groupsize", type=int, default=_UNSTATED_GROUP, help="checked against --load's file")
    add("--load", default="", help="a quantised .pt or .safetensors file")
    add("--text", help="answer this and exit")
    add("--min_length", type=int, default=10, help="fewest tokens, the prompt included (default: %(default)s)")
    add("--max_length", type=int, default=1024, help="most tokens, the prompt included (default: %(default)s)")
    add("--top_p", type=float, default=0.95, help="0 is greedy (default: %(default)s)")
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    add_device_flag(parser)
    return parser


def _ask() -> str:
    write("Human:\n")
    try:
        return input().removeprefix("\ufeff").removesuffix("\r")
    except EOFError:
        return ""
    except UnicodeDecodeError as error:
        raise ArgumentError(f"Standard input is not {error.encoding}. Convert it first") from None


def _answer(model: CausalLM, line: str, args: argparse.Namespace) -> None:
    reply = model.stream(
        pipeline_of(model.native).prompt_ids(f"Human: {line.strip()}\n\nAssistant:"),
        do_sample=True,
        max_new_tokens=None,  # a generation config's own would outrank the two lengths
        min_new_tokens=None,
        min_length=args.min_length,
        max_length=args.max_length,
        top_p=args.top_p,
        temperature=args.temperature,
    )
    write("Assistant:\n\n")
    show(reply)
    write(f"\n{'-' * 31}\n\n")


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    with reporting_errors():
        checks.integer("--min_length", args.min_length, 0)
        checks.integer("--max_length", args.max_length, 1)
        checks.number("--top_p", args.top_p, 0, 1)
        checks.number("--temperature", args.temperature, 0, 1e30)
        if not args.load and (args.wbits, args.groupsize) != (_UNSTATED_BITS, _UNSTATED_GROUP):
            warnings.warn("--wbits and --groupsize describe the file of --load, and none was given", stacklevel=1)
        device = check_device(args.device, "--device")
        if args.load:
            model = _load_quant(args.model, args.load, args.wbits, args.groupsize, device)
        else:
            model = CausalLM(args.model, device)
        if args.text is not None:
            _answer(model, args.text, args)
            return
        while line := _ask():
            try:
                _answer(model, line, args)
            except ArgumentError as error:  # a line that is too long need not cost the loaded model
                note(f"Error: {error}")


if __name__ == "__main__":
    main()
