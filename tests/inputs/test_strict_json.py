import math

import pytest

from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.inputs.strict_json import json_or_none, parse_json


@pytest.mark.parametrize("text", ["NaN", "-Infinity", "1e999", "[" * 65 + "]" * 65], ids=lambda text: text[:9])
def test_only_a_lenient_reading_takes_all_that_python_does(text):
    with pytest.raises(ArgumentError, match=r"^The row is (not valid JSON|nested more than 64)"):
        parse_json(text, "The row")
    assert (json_or_none(text) is None) == (text in ("NaN", "-Infinity"))
    value = parse_json(text, "The row", lenient=True)
    assert isinstance(value, list) or not math.isfinite(value)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("data", ["{", b'"\xff"', "9" * 5000, "[" * 500_000], ids=["cut", "bytes", "digits", "deep"])
def test_damage_raises_the_callers_error(data, lenient):
    with pytest.raises(CheckpointError, match=r"^config is (not valid JSON|nested)"):
        parse_json(data, "config", error=CheckpointError, lenient=lenient)
    assert json_or_none(data, lenient=lenient) is None
