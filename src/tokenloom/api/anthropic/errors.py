"""Words an error in Anthropic's shape."""

from typing import Any

from tokenloom.api.errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # The shape has no code, so agents look for these words before they shorten a conversation.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    # On this one, the official client sends the turn again with the whole conversation.
    details = {"details": {"error_code": "thread_unsupported_request"}} if error.field == "thread" else {}
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}", **details}}
