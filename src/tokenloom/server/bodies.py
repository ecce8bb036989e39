"""Reads a request's JSON body within its limits, and makes JSON responses."""

import asyncio
from collections.abc import Mapping

from fastapi import Request, Response

from tokenloom.api.errors import ApiError
from tokenloom.api.interface import Api, to_json


def json_response(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(data), status, headers, "application/json")


def error_response(api: Api, error: ApiError) -> Response:
    return json_response(api.error_body(error), error.status, error.headers)


def check_content_type(api: Api, headers: Mapping[str, str]) -> None:
    """Another site's form or script can send any type but JSON's without asking first.

    Where an API's own clients do so too, it is the Origin check that keeps pages out. So a browser must give an Origin.
    """
    if headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json":
        return
    hides_origin = "origin" not in headers and ("referer" in headers or "sec-fetch-site" in headers)
    if hides_origin or not api.any_content_type:
        raise ApiError(415, "The body must be JSON. Send the header Content-Type: application/json")


async def read_body(request: Request, seconds: float, limit: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), limit)
    except TimeoutError:
        message = f"The body did not arrive within {seconds:g} seconds (--client-timeout)"
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The body is over the limit of {limit:,} bytes")
