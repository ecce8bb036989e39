"""All that the server knows of an API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields
from tokenloom.api.reply import Reply
from tokenloom.api.served_model import ServedModel

PostEndpoint: TypeAlias = Callable[[ServedModel, Fields], Reply | dict[str, Any]]  # gives jobs to run, or the answer
GetEndpoint: TypeAlias = Callable[..., dict[str, Any]]  # takes the ServedModel, and the path's parameters by name


@dataclass(frozen=True)
class Api:
    posts: Mapping[str, PostEndpoint]
    gets: Mapping[str, GetEndpoint]
    unsupported: Mapping[str, str]  # why each path prefix is not served
    error_body: Callable[[ApiError], dict[str, Any]]
