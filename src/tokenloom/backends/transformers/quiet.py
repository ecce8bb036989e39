"""Keeps transformers silent and offline while it loads."""

import contextlib
import logging as levels
import os
import threading
import warnings
from collections.abc import Iterator

import torch
import transformers.integrations.hub_kernels  # noqa: F401 (some versions read _KERNELS for good on import)
from transformers.utils import logging

_KERNELS = "USE_HUB_KERNELS"
_lock = threading.RLock()  # the settings belong to the process, so two loads would restore each other's


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Leaves every setting as it was, and PyTorch's random numbers too."""
    with _lock, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        verbosity, kernels = logging.get_verbosity(), os.environ.get(_KERNELS)
        hook = logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
        try:
            logging.set_verbosity(levels.CRITICAL)
            os.environ[_KERNELS] = "NO"
            yield
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(verbosity)
            if kernels is None:
                os.environ.pop(_KERNELS, None)
            else:
                os.environ[_KERNELS] = kernels
