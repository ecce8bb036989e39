"""`tokenloom perplexity`."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from tokenloom.cli.command import command
from tokenloom.cli.flags import ENCODING, JSON, LOAD_FLAGS, MODEL, flag, given, switch
from tokenloom.cli.progress import ProgressReporter
from tokenloom.errors import errors_within
from tokenloom.evaluate import DEFAULT_WINDOW
from tokenloom.inputs.text_files import read_user_text
from tokenloom.system.terminal import write_fields, write_json

if TYPE_CHECKING:
    from tokenloom.evaluate.perplexity import Perplexity

_FLAGS = [
    flag("--context-length", int, "N", f"Default: {DEFAULT_WINDOW}, or the model's if fewer."),
    *(each for each in LOAD_FLAGS if each.name not in ("context_length", "chat_template", "draft_model")),
]
_FOR_BOTH = ("context_length", "precision", "threads", "device", "cache_bytes", "ignore_own_code")
_SHARED_FLAGS = ", ".join(f"--{name}" for name in _FOR_BOTH).replace("_", "-")


@command(
    MODEL,
    click.Argument(["path"], metavar="TEXTFILE"),
    ENCODING,
    flag("--stride", int, "N", "Tokens between windows' starts. Default: no overlap."),
    flag("--max-tokens", int, "N", "Use only the first N tokens."),
    switch("--second-halves", "Score only each window's second half, as llama.cpp does."),
    flag("--against", str, "OTHER", f"Add the KL from this model. It shares only {_SHARED_FLAGS}."),
    JSON,
    *_FLAGS,
)
def perplexity(source: str, path: str, against: str | None, as_json: bool, **values: Any) -> None:
    """Measure perplexity on a text, and distance from another model.

    \b
    tokenloom perplexity MODEL text.txt --bits 4 --against MODEL
    """
    from tokenloom.evaluate.perplexity import check_options
    from tokenloom.evaluate.perplexity import perplexity as measure
    from tokenloom.loading.loader import load

    options = {name: values[name] for name in ("context_length", "stride", "max_tokens")}
    options["second_halves"] = bool(values["second_halves"])
    check_options(**options)
    text = read_user_text(path, "text file", values["encoding"])
    loading = given(_FLAGS, values)
    with ExitStack() as stack:
        model = stack.enter_context(load(source, speculate=False, **loading))
        shared = {name: loading[name] for name in _FOR_BOTH if name in loading}
        with errors_within("<opt:against>"):
            reference = None if against is None else stack.enter_context(load(against, speculate=False, **shared))
        result = measure(model, text, against=reference, progress=stack.enter_context(ProgressReporter()), **options)
    if as_json:
        kept = asdict(result).items()
        write_json({k: v for k, v in kept if v is not None or against is not None or k == "perplexity_error"})
    else:
        write_fields(_fields(result))


def _fields(result: "Perplexity") -> dict[str, str]:
    def shown(value: float | None, error: float | None, form: str) -> str:
        return f"{value:{form}}" + ("" if error is None else f" +/- {error:{form}}")

    fields = {"perplexity": shown(result.perplexity, result.perplexity_error, ".4f")}
    if result.mean_kl is not None:
        fields |= {
            "reference perplexity": shown(result.reference_perplexity, None, ".4f"),
            "perplexity ratio": shown(result.perplexity_ratio, result.perplexity_ratio_error, ".4f"),
            "mean KL": shown(result.mean_kl, result.mean_kl_error, ".6f"),
            "99th percentile KL": shown(result.p99_kl, None, ".6f"),
            "same top token": shown(result.top_agreement, result.top_agreement_error, ".2%"),
        }
    return fields | {
        "tokens scored": f"{result.tokens:,}",
        "windows": f"{result.windows:,} of up to {result.context_length:,} tokens, stride {result.stride:,}",
    }
