"""JSON and server-sent events, in and out."""

import asyncio
import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from fastapi import Request, Response

from tokenloom.server.config import MAX_BODY_BYTES, MAX_NESTING
from tokenloom.server.errors import ApiError

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


def json_response(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(data), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers)


async def read_body(request: Request, seconds: float) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON. Send the header Content-Type: application/json")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        message = f"The body did not arrive within {seconds:g} seconds (--client-timeout)"
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is too large")
    return number


def parse_body(data: bytes) -> Any:
    too_deep = f"The body is nested more than {MAX_NESTING} deep"
    try:
        body = json.loads(data, parse_float=_finite, parse_constant=_no_constant)
    except RecursionError:
        raise ApiError(400, too_deep) from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    level = [body] if isinstance(body, dict | list) else []
    for _ in range(MAX_NESTING):
        inside = (item for each in level for item in (each.values() if type(each) is dict else each))
        if not (level := [item for item in inside if type(item) in (dict, list)]):
            return body
    raise ApiError(400, too_deep)
