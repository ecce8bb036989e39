"""Loading for the stand-ins, whose own arguments leave no room for Tokenloom's."""

import os
from typing import Any

from tokenloom import checks
from tokenloom.loading import Source, load
from tokenloom.model import Model

PRECISION = "TOKENLOOM_COMPAT_PRECISION"


def load_native(source: Source, **options: Any) -> Model:
    precision = checks.one_of(PRECISION, os.environ.get(PRECISION) or "fast", ("fast", "exact"))
    return load(source, precision=precision, **options)
