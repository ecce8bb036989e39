"""The two ways in which rendering a chat template can fail."""

from typing import NoReturn

from tokenloom.errors import ArgumentError


class RejectedMessagesError(ArgumentError):
    """A template refused these messages or failed on them. It may take them in another form."""


class UnusableTemplateError(ArgumentError):
    """A template does not compile or passed a limit, so no change to the messages is worth trying."""


def exceeded(what: str) -> NoReturn:
    raise UnusableTemplateError(
        f"The chat template was stopped: {what}. "
        "Load the model with another <opt:chat_template>, or send a plain prompt"
    )
