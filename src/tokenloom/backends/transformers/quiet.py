"""Keeps transformers silent and offline while it loads."""

import contextlib
import logging as levels
import threading
import warnings
from collections.abc import Iterator

import torch
import transformers.integrations.hub_kernels  # noqa: F401 (some versions read USE_HUB_KERNELS only once)
from transformers.utils import logging

from tokenloom.system import host

_lock = threading.RLock()  # the settings belong to the process, so two loads would restore each other's


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers for a block, then restores its settings and PyTorch's random state."""
    offline = host.with_variable("USE_HUB_KERNELS", "NO")
    with _lock, offline, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        verbosity = logging.get_verbosity()
        hook = logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
        try:
            logging.set_verbosity(levels.CRITICAL)
            yield
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(verbosity)
