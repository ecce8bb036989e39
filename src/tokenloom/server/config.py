"""The server's settings and limits. docs/server.md describes each."""

import ipaddress
import re
from dataclasses import dataclass, field

from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks

MAX_BODY_BYTES = 4 * 2**20
MAX_PICTURE_BODY_BYTES = 32 * 2**20  # if any of the models reads pictures


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: tuple[str, ...] = field(default=(), repr=False)
    no_api_key: bool = False
    served_name: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    max_requests: int = 256
    prompt_chunk: int = 128
    client_timeout: float = 30
    drain_timeout: float = 30

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_key):
            raise ArgumentError("--api-key must be one or more ASCII letters, digits and punctuation marks")
        for origin in self.allow_origin:
            if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/\s*]+", origin):
                checks.refuse("--allow-origin", origin, "* or an origin with no path, such as https://example.com")
        for host in self.allow_host:
            if not re.fullmatch(r"\*|[\w.-]+|\[[\da-fA-F:.]+\]", host):
                checks.refuse("--allow-host", host, "* or a host's name with no port, such as example.com")

    def check_exposure(self) -> None:
        """Refuses to open the model to other machines by an oversight."""
        if self.api_key and self.no_api_key:
            raise ArgumentError("--no-api-key contradicts the key in --api-key or TOKENLOOM_API_KEY. Leave one out")
        if not (self.api_key or self.no_api_key or is_loopback(self.host)):
            raise ArgumentError(
                f"Anyone who can reach this machine at {self.host!r} could use the model. Set --api-key or "
                "TOKENLOOM_API_KEY, or give --no-api-key if that is meant"
            )
