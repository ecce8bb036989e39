"""Orders many jobs that score, so that a prompt with several continuations is computed once."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from tokenloom.backends import Limits, Outcome
from tokenloom.backends.cpu.row_sampler import RowSampler
from tokenloom.engine.job import Job
from tokenloom.pipeline.scoring import ScoreJob

_ROUND_TOKENS = 8192
_STATES_EACH = 4  # of a recurrent model, for each prompt: two to run it, and room for its snapshot to last


class BranchJob(Job):
    """Computes the prompt of `branches`, and scores the first token of each. They then find it whole in the cache."""

    def __init__(self, branches: Sequence[ScoreJob], sampler: RowSampler) -> None:
        last = branches[0].first_wanted
        super().__init__(branches[0].tokens[: last + 1], last, last + 1)
        self.raw, self.adapter, self.reusable_prefix = True, branches[0].adapter, 0
        self._branches, self._sampler = branches, sampler

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if outcome.logits:
            for job in self._branches:
                job.accept(Outcome([self._sampler.score(outcome.logits.cast("f"), job.tokens[self.end], job.top)]), 0)
            self.first_wanted, self.done = self.end, True


def rounds(jobs: Sequence[ScoreJob], limits: Limits) -> Iterator[list[list[int]]]:
    """Groups the jobs' indices by prompt, in rounds that the cache can hold. Like prompts sort together."""

    def prompt(index: int) -> tuple[bytes, int]:
        job = jobs[index]
        return job.tokens[: job.first_wanted + 1].tobytes(), index if job.insets or job.done else -1

    pages = min(limits.pages, limits.window_pages) if limits.window else limits.pages
    budget, most = min(_ROUND_TOKENS, pages * limits.page_tokens // 2), limits.states // _STATES_EACH
    groups, size, shared = list[list[int]](), 0, 0
    for _, members in groupby(sorted(range(len(jobs)), key=prompt), prompt):
        group = list(members)
        tokens = jobs[group[0]].first_wanted
        tokens += sum(jobs[index].end - jobs[index].first_wanted + limits.page_tokens for index in group)
        if groups and (size + tokens > budget or (limits.states and shared and shared >= most)):
            yield groups
            groups, size, shared = [], 0, 0
        groups.append(group)
        size, shared = size + tokens, shared + (len(group) > 1)
    if groups:
        yield groups
