"""The command, with faults that a request picks by its seed, and prompts that take long to prefill.

A chat whose template arguments have `say` gets that text as its reply.
"""

import time

from tokenloom.backends import Choice
from tokenloom.backends.cpu.backend import STEP_TOKENS
from tokenloom.cli import main
from tokenloom.engine.generation import GenerationJob
from tokenloom.engine.prefill import PrefillPlanner
from tokenloom.errors import GenerationError, OutOfMemoryError

FAILING, SLOW = 666, 777  # fails at its fourth token; takes a tenth of a second over each
STARVED = 888  # runs out of memory
CRAWLING = 7  # a prompt that starts with this id is prefilled one token in a step, and each step takes half a second


def rig(patch=setattr):
    """Pass `monkeypatch.setattr` to have it undone when the test ends."""
    accept, plan = GenerationJob.accept, PrefillPlanner.__init__

    def rigged_accept(job, outcome, seconds):
        if job.sampling.seed == FAILING and len(job.tokens) >= job.sampling.prompt_tokens + 3:
            raise GenerationError("The rigged failure")
        if job.sampling.seed == STARVED:
            raise OutOfMemoryError("The rigged shortage")
        if job.sampling.seed == SLOW:
            time.sleep(0.1)
        if (script := (job.options.template_args or {}).get("say")) and outcome.choices:
            ids = [*job.codec.encode_continuation(script, job.codec.size), *job.codec.end_ids]
            outcome.choices = [Choice(ids[len(job.tokens) - job.sampling.prompt_tokens])]
        accept(job, outcome, seconds)

    def rigged_plan(planner, roster, prefilling, tokens, *others):
        crawling = any(job.tokens[0] == CRAWLING and not job.done for job in (*prefilling, *roster.waiting))
        time.sleep(0.5 * crawling)
        plan(planner, roster, prefilling, min(tokens, 1 if crawling else STEP_TOKENS), *others)

    patch(GenerationJob, "accept", rigged_accept)
    patch(PrefillPlanner, "__init__", rigged_plan)


if __name__ == "__main__":
    rig()
    main()
