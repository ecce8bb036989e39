"""How a family says that a sound model is beyond it."""

from tokenloom.errors import CheckpointError


class NotNativeError(CheckpointError):
    """The model has no native description. With `backend` unset, the transformers back end is tried instead."""
