"""What a job is asked to do, and how a job from an earlier version of the stored format goes on as it began."""

from dataclasses import dataclass, replace

from tokenloom.batch.row_parser import RowParser
from tokenloom.batch.runner import RunnerConfig
from tokenloom.options import NO_CHECKPOINT_RULES

_VERSION_1_ROW_OPTIONS = (
    *("system", "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop", "stop_ids", "ignore_eos"),
    *("add_special_tokens", "skip_special_tokens", "template_args", "logprobs", "speculate", "json_schema", "regex"),
    *("grammar", "tools", "tool_choice", "parallel_tool_calls", "split_reasoning"),
)
_NO_LIMIT = 2**31  # past any window


@dataclass(frozen=True)
class JobSpec:
    config: RunnerConfig
    parser: RowParser
    input: str
    output: str
    format: str | None = None
    force: bool = False
    ray: str | None = None
    workers: int | None = None
    sheet: str | None = None
    prefix: str = ""  # of the columns that a CSV output adds
    retry_failed: bool = False


def from_version_1(job: JobSpec) -> JobSpec:
    """Returns the same job, with the behaviour that version 1 took for granted spelled out."""
    parser = replace(
        job.parser,
        chat=bool(job.parser.chat),
        row_options=_VERSION_1_ROW_OPTIONS,
        chat_cells=job.parser.column is not None,
        strict_encoding=False,
        minus_one_seed=2**64 - 1,
    )
    options = {**NO_CHECKPOINT_RULES, "max_tokens": _NO_LIMIT, **job.config.options}
    if options.get("seed") == -1:
        options["seed"] = parser.minus_one_seed
    config = replace(job.config, options=options, interactive=False, fail_broken_off=False)
    return replace(job, config=config, parser=parser)
