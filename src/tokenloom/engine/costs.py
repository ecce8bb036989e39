"""Running estimates of how long a decoding step takes, by its number of tokens."""

_SLOPE = 0.1  # a further token's assumed share of a one-token step. It is low, so that longer steps get tried
_CLIP = 1.5  # the most that one step counts as off by: a thread that loses its core makes a wild outlier
_PACE_GAIN = 0.3
_LEAST_GAIN = 0.1
_FORGET_EVERY = 512  # steps. An estimate that came out too high would never be tried, and so never corrected
_KEPT = 0.85


def _assumed(count: int) -> float:
    return 1 + _SLOPE * (count - 1)


def _surprise(seconds: float, expected: float) -> float:
    return min(max(seconds / expected, 1 / _CLIP), _CLIP)


class Costs:
    """A step of n tokens takes `pace * relative[n]` seconds, and one of the draft model `draft_share` of that.

    Depth and the machine's load move the pace, which every step updates. `relative` is learned only when the count
    differs from that of the step before, so a count that has not run for a while still compares fairly.
    """

    def __init__(self, most_tokens: int, draft_share: float = 1.0) -> None:
        self.relative = [_assumed(count) for count in range(most_tokens + 1)]
        self.draft_share = self._assumed_draft_share = draft_share
        self._visits = [0] * len(self.relative)
        self._pace = 0.0
        self._last_count = 0
        self._steps = 0

    def record(self, count: int, seconds: float) -> None:
        if not self._pace:
            self._pace = seconds / self.relative[count]
            self._visits[count] = 1
            self._last_count = count
            return
        surprise = _surprise(seconds, self._pace * self.relative[count])
        if count != self._last_count:
            self._last_count = count
            surprise /= self._correct(count, surprise)
        self._pace *= surprise**_PACE_GAIN
        self._steps += 1
        if not self._steps % _FORGET_EVERY:
            self._forget()

    def record_draft(self, count: int, seconds: float) -> None:
        if self._pace:
            expected = self._pace * self.relative[count] * self.draft_share
            self.draft_share *= _surprise(seconds, expected) ** _PACE_GAIN

    def _correct(self, count: int, surprise: float) -> float:
        """Larger counts that have never run move with this one."""
        self._visits[count] += 1
        factor: float = surprise ** max(1 / (1 + self._visits[count]), _LEAST_GAIN)
        self.relative[count] *= factor
        for larger in range(count + 1, len(self.relative)):
            if self._visits[larger]:
                break
            self.relative[larger] *= factor
        return factor

    def _forget(self) -> None:
        before = self.relative[self._last_count]
        self.relative = [cost**_KEPT * _assumed(count) ** (1 - _KEPT) for count, cost in enumerate(self.relative)]
        self._visits = [min(visits, 2) for visits in self._visits]
        self._pace *= before / self.relative[self._last_count]
        self.draft_share = self.draft_share**_KEPT * self._assumed_draft_share ** (1 - _KEPT)
