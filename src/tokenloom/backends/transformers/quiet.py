"""Keeps transformers silent and offline while it loads, and reports its failures as Tokenloom's."""

import contextlib
import logging as levels
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers.integrations.hub_kernels  # now, since some versions read USE_HUB_KERNELS only once
from transformers.utils import logging

from tokenloom.backends.torch.guard import is_out_of_memory
from tokenloom.errors import CheckpointError, TokenloomError
from tokenloom.system import host

_lock = threading.RLock()  # the settings belong to the process, so two loads would restore each other's


@contextlib.contextmanager
def quietly(path: Path, doing: str) -> Iterator[None]:
    """Silences transformers for a block, then restores its settings and PyTorch's random state. Errors name `path`."""
    offline = host.with_variable("USE_HUB_KERNELS", "NO")
    with _lock, offline, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        verbosity = logging.get_verbosity()
        hook = logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
        try:
            logging.set_verbosity(levels.CRITICAL)
            yield
        except Exception as error:  # a model's code fails on a bad config in any way at all
            if isinstance(error, TokenloomError | MemoryError) or is_out_of_memory(error):
                raise
            reason = " ".join(str(error).split())[:500]
            raise CheckpointError(
                f"{path}: transformers {transformers.__version__} could not {doing}. {type(error).__name__}: {reason}"
            ) from error
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(verbosity)
