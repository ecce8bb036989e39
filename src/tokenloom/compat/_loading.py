"""Loading for the stand-ins, whose own arguments leave no room for Tokenloom's."""

import os
from typing import Any

from tokenloom import checks
from tokenloom.loading import load
from tokenloom.model import Model
from tokenloom.sources import Source

PRECISION = "TOKENLOOM_COMPAT_PRECISION"


def load_native(source: Source, **options: Any) -> Model:
    """Exact by default: the scripts never round activations to 8 bits, and that would change their greedy text."""
    precision = checks.one_of(PRECISION, os.environ.get(PRECISION) or "exact", ("fast", "exact"))
    return load(source, precision=precision, **options)
