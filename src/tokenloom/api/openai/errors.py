"""Words an error in OpenAI's shape."""

from typing import Any

from tokenloom.api.errors import ApiError

_SAMPLING_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop")
_OPENAI_CODES = (
    *("missing_required_parameter", "unknown_parameter", "unsupported_parameter", "unsupported_value"),
    *("context_length_exceeded", "invalid_api_key", "model_not_found", "rate_limit_exceeded"),
    "previous_response_not_found",
)


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    param = error.option if error.option in _SAMPLING_FIELDS else error.field
    code = error.code if error.code in _OPENAI_CODES else None
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}
