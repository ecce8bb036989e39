"""The jobs that wait for room in the KV cache, by request."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, count, islice

from tokenloom.engine.job import Job

_NEAR = 32  # requests at each end of the line that a step looks at first


class Queue:
    """A line of requests, each with its jobs in order. One goes to the back whenever a job of its own is admitted.

    A job that is done stays until it comes to the front of its request.
    """

    def __init__(self) -> None:
        self.requests: OrderedDict[object, deque[Job]] = OrderedDict()
        self._turns = count(1)

    def __bool__(self) -> bool:
        return bool(self.requests)

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(self.requests.values())

    def renew(self, job: Job) -> None:
        """Makes the job the youngest."""
        job.turn = next(self._turns)

    def append(self, job: Job) -> None:
        self.renew(job)
        self.requests.setdefault(job.request, deque()).append(job)

    def put_back(self, job: Job) -> None:
        self.requests.setdefault(job.request, deque()).appendleft(job)
        self.requests.move_to_end(job.request, last=False)

    def first_of(self, request: object) -> Job | None:
        jobs = self.requests.get(request)
        while jobs and jobs[0].done:
            jobs.popleft()
        if jobs:
            return jobs[0]
        self.requests.pop(request, None)
        return None

    def take(self, job: Job) -> None:
        """Removes the first job of a request."""
        self.requests[job.request].popleft()
        if (following := self.first_of(job.request)) and following.cached_tokens is None:  # it has never run
            self.renew(following)
            self.requests.move_to_end(job.request)

    def ends(self) -> list[Job]:
        """Returns the first jobs of the oldest requests and of the newest, so a step's cost is bounded."""
        near = dict.fromkeys([*islice(self.requests, _NEAR), *islice(reversed(self.requests), _NEAR)])
        return [job for request in near if (job := self.first_of(request))]
