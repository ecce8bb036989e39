"""The signature of a thinking block. It proves nothing, and only carries thinking that the caller chose not to see."""

import base64

_MARK = b"tokenloom:"


def sign(omitted: str) -> str:
    return base64.b64encode(_MARK + omitted.encode()).decode()


def omitted_thinking(signature: str) -> str:
    """Gives back what `sign` was given. Another server's signature holds nothing that can be read."""
    try:
        data = base64.b64decode(signature)
        return data.removeprefix(_MARK).decode() if data.startswith(_MARK) else ""
    except ValueError:
        return ""
