"""The JSON schema of a Pydantic model, with the checks that Pydantic makes and leaves out of its own."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from tokenloom.grammar.formats import DATE, TIME, ZONE
from tokenloom.grammar.subschemas import walk

_REAL = r"(\d{1,24}(\.\d{0,24})?|\.\d{1,24})([eE][+-]?\d{1,2})?"
_KEYS = {"int": r"^-?(0|[1-9]\d{0,23})$", "float": f"^-?{_REAL}$", "bool": "^(true|false)$"}
_ZONES = {None: f"{ZONE}?", "naive": ""}
_BOUNDS = ("le", "ge", "lt", "gt", "multiple_of", "max_digits", "decimal_places")


def _string(pattern: str) -> dict[str, Any]:
    return {"type": "string", "pattern": f"^({pattern})$"}


class _SchemaGenerator(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Makes a bounded Decimal a number, since no pattern can hold a string to a bound."""
        number = super().decimal_schema(schema)["anyOf"][0]
        if not any(key in schema for key in _BOUNDS):
            return {"anyOf": [number, _string(f"[+-]?{_REAL}")]}
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is None:
            return {"allOf": [number, {} if places is None else {"multipleOf": 10**-places}]}
        sizes = [(each, 10 ** (digits - each)) for each in (range(digits + 1) if places is None else [places])]
        ways = [{"multipleOf": 10**-each, "exclusiveMinimum": -top, "exclusiveMaximum": top} for each, top in sizes]
        return {"allOf": [number, {"anyOf": ways}]}

    def complex_schema(self, schema: Any) -> dict[str, Any]:
        return _string(f"[+-]?{_REAL}(j|[+-]{_REAL}j)?")

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _string(f"{DATE}[T ]{TIME}{_ZONES.get(schema.get('tz_constraint'), ZONE)}")

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _string(TIME + _ZONES.get(schema.get("tz_constraint"), ZONE))

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        return super().url_schema(schema) | ({"pattern": f"^({schemes})://[^/?#]"} if schemes else {})

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        whole, keys = super().dict_schema(schema), schema.get("keys_schema", {}).get("type")
        return whole | ({"propertyNames": {"pattern": _KEYS[keys]}} if keys in _KEYS else {})


def schema_of(model: Any) -> dict[str, Any]:
    """Returns a model's schema with its objects closed: Pydantic would drop or refuse a key that it does not know."""
    schema: dict[str, Any] = model.model_json_schema(schema_generator=_SchemaGenerator)
    for part in walk(schema):
        if isinstance(part, dict) and part.get("type") == "object" and {"properties", "patternProperties"} & set(part):
            part.setdefault("additionalProperties", False)
    return schema
