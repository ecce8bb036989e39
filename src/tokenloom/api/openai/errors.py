"""Failures, in OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import ArgumentError, GenerationError, TokenloomError

_SAMPLING_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop")


class ApiError(TokenloomError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.api_code = code
        self.param = param
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.api_code}}


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ArgumentError):
        param = error.option if error.option in _SAMPLING_FIELDS else None
        return ApiError(
            400, str(error), param=param, code=error.code if error.code == "context_length_exceeded" else None
        )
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
