"""Tells a misspelt field from another program's, and logs the names of those that are ignored."""

import logging
import threading
from collections.abc import Collection

MAX_NAME = 80
MAX_LOGGED = 256
_LIKENESS = 0.88  # a slip in a name of five letters is above this, and top_a beside top_k is below it
# Real fields of other programs, which are that close to a known one.
_NOT_SLIPS = frozenset(
    ["mode", "models", "images", "reasoningEffort", "return_token_ids", "speed", "strict_mode", "thinking"]
)

_log = logging.getLogger("tokenloom.server")
_logged: set[str] = set()
_lock = threading.Lock()


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def near_miss(name: str, known: Collection[str]) -> str | None:
    """Finds the known field that `name` is a misspelling of, as `maxTokens` and `max_token` are of `max_tokens`."""
    import difflib

    spellings = {_folded(each): each for each in sorted(known)}
    close = [] if name in _NOT_SLIPS else difflib.get_close_matches(_folded(name), spellings, 1, _LIKENESS)
    return spellings[close[0]] if close else None


def log_once(name: str, kind: str = "unknown field") -> None:
    """Says that something is ignored, the first time that this process meets it. Only ASCII reaches the terminal."""
    line = f"Ignoring the {kind} {name[: 2 * MAX_NAME]!a}"
    with _lock:
        if line in _logged or len(_logged) == MAX_LOGGED:
            return
        _logged.add(line)
        more = f". That makes {MAX_LOGGED} such names, and no more are logged" if len(_logged) == MAX_LOGGED else ""
    _log.warning("%s%s", line, more)
