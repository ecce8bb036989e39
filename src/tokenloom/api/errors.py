"""Gives every failure an HTTP status. Each API words the result in its own shape."""

import logging
import traceback
from collections.abc import Mapping

from tokenloom.errors import ArgumentError, GenerationError, TokenloomError, literal


class ApiError(TokenloomError):
    """An error with an HTTP status. `field` is the path of the body's field at fault, such as `messages[0].role`."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        option: str | None = None,
        field: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(literal(message), code=code, option=option)
        self.status = status
        self.field = field
        self.headers = headers


def as_api_error(error: BaseException) -> ApiError:
    """Chooses a status by the error's class and code, and logs an error that was not raised on purpose."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ArgumentError):
        return ApiError(400, str(error), code=error.code, option=error.option)
    if isinstance(error, GenerationError) and error.code == "no_token_allowed":  # a client would retry a 500
        return ApiError(400, str(error))
    if isinstance(error, MemoryError):
        return ApiError(503, str(error) if isinstance(error, TokenloomError) else "The server is out of memory")
    if isinstance(error, TokenloomError):
        return ApiError(500, str(error))
    # The exception's own message is left out, since it may quote a prompt.
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("tokenloom.server").error("A request failed with %s:\n%s", type(error).__name__, where)
    return ApiError(500, f"The request failed with {type(error).__name__}. The server's log says where")
