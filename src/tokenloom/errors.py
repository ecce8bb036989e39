"""The exceptions that Tokenloom raises."""


class TokenloomError(Exception):
    """The base of every error that Tokenloom raises on purpose."""


class ArgumentError(TokenloomError, ValueError):
    """An argument, option or prompt cannot be used."""


class CheckpointError(TokenloomError, ValueError):
    """A model's files are missing, damaged, inconsistent or of a kind that is not supported."""


class OutOfMemoryError(TokenloomError, MemoryError):
    """The model does not fit in the memory that is available."""


class GenerationError(TokenloomError):
    """A request failed while it ran. Other requests are not affected."""
