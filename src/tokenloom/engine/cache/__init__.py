"""The KV cache's bookkeeping: which job holds which page and state. The tensors belong to the back end."""

from typing import TYPE_CHECKING, cast

from tokenloom.backends import Backend, States, WindowedBackend
from tokenloom.engine.cache.hybrid import HybridCache
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.cache.whole_states import WholeStateCache

if TYPE_CHECKING:
    from tokenloom.engine.cache.disk import DiskCache


def create_cache(backend: Backend, states: States | None, disk: "DiskCache | None") -> KVCache:
    """Returns an empty cache for the kinds of layer that the back end's limits declare."""
    if (limits := backend.limits).window or limits.states:
        cache: KVCache = HybridCache(limits, backend.copy_page, cast(WindowedBackend, backend).copy_window_page)
    else:
        cache = WholeStateCache(limits, states) if states else KVCache(limits, backend.copy_page)
    if disk:
        disk.forget()
    cache.disk = disk
    return cache
