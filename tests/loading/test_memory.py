"""How one budget is divided between pages, window pages and recurrent states."""

import pytest

from tokenloom import ArgumentError
from tokenloom.backends import Limits
from tokenloom.backends.stages import PAGE_TOKENS
from tokenloom.loading.memory import DeviceMemory, cache_size


@pytest.mark.parametrize("sizes", [(1000, 5000, 0), (0, 5000, 0), (1000, 0, 90_000), (0, 0, 90_000), (10, 50, 900)])
def test_one_budget_is_shared_out(sizes):
    page, window_page, state = sizes
    pool = DeviceMemory("cpu", 2**32, 0, page, "", 512 * bool(window_page), window_page, state)
    least = page + window_page + 2 * state
    with pytest.raises(ArgumentError, match=f"at least {least} "):
        cache_size([pool], 4096, least - 1)
    for budget in (least, 3 * least, 20 * least):
        size = cache_size([pool], 4096, budget)
        assert budget - least <= size.bytes_in(pool) <= budget
        assert (size.window_pages >= 1, size.states >= 2) == (bool(window_page), bool(state))
    size = cache_size([pool], 4096, None)
    assert (
        Limits(1, 1, size.pages, PAGE_TOKENS, window=pool.window, window_pages=size.window_pages).longest_text
        >= 4 * 4096
    )
    assert not state or size.states > 2 * 16
