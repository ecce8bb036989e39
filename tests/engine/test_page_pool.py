"""The page pool, with plain lists standing in for the cache."""

from hypothesis import given
from hypothesis import strategies as st

from tokenloom.engine.cache.page_pool import PagePool

PAGE = 4


class Cache:
    """Each slot holds the whole prefix that was computed into it, as keys and values depend on it all."""

    def __init__(self, pages):
        self.slots = [[None] * PAGE for _ in range(pages)]
        self.pool = PagePool(
            pages, PAGE, lambda source, target: self.slots.__setitem__(target, list(self.slots[source]))
        )

    def compute(self, table, tokens, start, end):
        for i in range(start, end):
            self.slots[table.pages[i // PAGE]][i % PAGE] = tokens[: i + 1]
        self.pool.share(table, tokens, end)

    def holds(self, table, tokens, end):
        return all(self.slots[table.pages[i // PAGE]][i % PAGE] == tokens[: i + 1] for i in range(end))

    def run(self, tokens):
        table, cached = self.pool.open(tokens[:-1], len(tokens), 0)
        self.compute(table, tokens, cached, len(tokens))
        self.pool.close(table, tokens, len(tokens))
        return cached


def test_prefixes_are_reused_to_the_token():
    cache = Cache(20)
    assert [cache.run(tokens) for tokens in ("abcdefghij", "abcdefghijkl", "abcdeXghij", "abX", "X")] == [
        0,
        10,
        5,
        2,
        0,
    ]


def test_the_least_recently_used_tail_goes_first():
    cache = Cache(5)
    for tokens in ("aaaabbbb", "ccccdddd", "eeeeffff"):
        cache.run(tokens)
    assert cache.run("aaaab") == 4


def test_a_growing_text_leaves_no_trail_of_partial_pages():
    cache = Cache(50)
    assert [cache.run("abcdefghijk"[:length]) for length in range(1, 12)] == list(range(11))
    assert sum(any(page) for page in cache.slots) <= 4


@given(
    st.lists(
        st.tuples(st.text("ab", min_size=1, max_size=18), st.integers(0, 99), st.integers(0, 9)),
        min_size=20,
        max_size=60,
    )
)
def test_a_block_table_always_holds_its_own_tokens_and_every_page_comes_back(actions):
    cache, running = Cache(9), []
    for tokens, pick, progress in actions:
        if opened := cache.pool.open(tokens[:-1], len(tokens), 0):
            running.append([opened[0], tokens, opened[1]])
        job = table, tokens, computed = running[pick % len(running)]
        job[2] = min(len(tokens), computed + progress)
        cache.compute(table, tokens, computed, job[2])
        assert all(cache.holds(*each) for each in running)
        assert cache.pool.available == 9 - len({page for each in running for page in each[0].pages})
        if progress % 2:
            running.remove(job)
            cache.pool.close(*job)
    for job in running:
        cache.pool.close(*job)
    assert cache.pool.available == 9
