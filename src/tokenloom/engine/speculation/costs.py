"""Running estimates of how long a decode step takes, by its number of tokens."""

from collections import deque
from itertools import pairwise

_SLOPE = 0.15  # a further token's assumed share of a one-token step. It is low, so that longer steps get tried
_CLIP = 2.0  # the most that one step counts as off by: a thread that loses its core makes a wild outlier
_PACE_GAIN = 0.3
_LEAST_GAIN = 0.04
_MEMORY = 1024  # steps. An estimate that came out too high would never be tried, and so never corrected


def _assumed(count: int) -> float:
    return 1 + _SLOPE * (count - 1)


def _clipped_ratio(seconds: float, expected: float) -> float:
    return min(max(seconds / expected, 1 / _CLIP), _CLIP)


class StepCosts:
    """Models a step of n tokens as `pace * relative[n]` seconds, and a drafter's step as `draft_share` of that.

    Depth and the machine's load move the pace, which follows the latest steps. `relative` is learned only when
    the count differs from the step before, so a count that has not run for a while still compares fairly.
    """

    def __init__(self, most_tokens: int, draft_share: float = 1.0) -> None:
        self.most_tokens = most_tokens
        self.relative = [_assumed(count) for count in range(most_tokens + 1)]
        self.draft_share = self._assumed_draft_share = draft_share
        self._visits: dict[int, tuple[int, int]] = {}  # for each measured count: how often, and when last
        self._pace = 0.0
        self._last_count = 0
        self._recent: deque[float] = deque(maxlen=12)
        self._steps = 0

    def record(self, count: int, seconds: float) -> None:
        if count == self._last_count:
            self._recent.append(seconds)
        else:
            self._switch(count, seconds)
        self._steps += 1
        if not self._steps % _MEMORY:
            self._forget()

    def record_draft(self, count: int, seconds: float) -> None:
        if pace := self._settle():
            self.draft_share *= _clipped_ratio(seconds, pace * self.relative[count] * self.draft_share) ** _PACE_GAIN

    def _settle(self) -> float:
        """Returns the pace. It takes in steps at an unchanged count only now, so that `record` is cheap."""
        while self._recent:
            measured = self._recent.popleft() / self.relative[self._last_count]
            self._pace = self._pace * _clipped_ratio(measured, self._pace) ** _PACE_GAIN if self._pace else measured
        return self._pace

    def _switch(self, count: int, seconds: float) -> None:
        pace = self._settle()
        visits = self._visits.get(count, (0, 0))[0] + 1
        self._visits[count] = visits, self._steps
        self._last_count = count
        self._recent.append(seconds)
        if pace:
            gain = max(1 / (visits + 0.3), _LEAST_GAIN)
            self.relative[count] *= _clipped_ratio(seconds, pace * self.relative[count]) ** gain
            if visits < 8:
                self._fill_in()

    def _fill_in(self) -> None:
        """Interpolates the counts between measured ones, and scales the assumed shape for those outside them."""
        relative, known = self.relative, sorted(self._visits)
        for low, high in pairwise(known):
            for count in range(low + 1, high):
                relative[count] = relative[low] + (relative[high] - relative[low]) * (count - low) / (high - low)
        for edge, counts in ((known[0], range(known[0])), (known[-1], range(known[-1] + 1, len(relative)))):
            scale = relative[edge] / _assumed(edge)
            for count in counts:
                relative[count] = scale * (1 + _SLOPE * (count - 1))

    def _forget(self) -> None:
        self._visits = {
            count: (min(visits, 3), last)
            for count, (visits, last) in self._visits.items()
            if last > self._steps - _MEMORY or count == self._last_count
        }
        self._fill_in()
        self.draft_share = (self.draft_share * self._assumed_draft_share) ** 0.5
