"""Faults in a part of a schema. Their messages say what is wrong, and whoever catches one adds where."""


class SchemaError(Exception):
    """The base of the others. None of them leaves the package."""


class MalformedError(SchemaError):
    """A schema is not valid JSON Schema."""


class UnenforceableError(SchemaError):
    """A schema is valid, but no grammar can express it."""


class TooComplexError(SchemaError):
    """Work on a schema or a grammar passed its limit of steps, time or size."""
