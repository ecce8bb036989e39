"""Fields, for batch files."""

from tokenloom.api.fields import Fields

__all__ = ["Fields"]
