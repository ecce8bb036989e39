"""How one budget is divided between pages, window pages and recurrent states."""

import os
import subprocess
import sys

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


LIMITED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[2]) * 2**20,) * 2)
import tokenloom
try:
    model = tokenloom.load(sys.argv[1], context_length=2**23, threads=2)
    print(model.info.cache_bytes < int(sys.argv[2]) * 2**20, len(model.generate("Hi", max_tokens=3).token_ids))
except tokenloom.OutOfMemoryError as error:
    print("ulimit -v" in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced limit on address space")
@pytest.mark.parametrize(("mebibytes", "printed"), [(1000, "True 3\n"), (600, "True 3\n"), (200, "True\n")])
def test_a_long_window_fits_its_cache_to_the_address_space(toy, mebibytes, printed):
    command = [sys.executable, "-c", LIMITED, toy("llama"), str(mebibytes)]
    assert subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"}) == printed
