"""Errors keep their code, option and marks, and a user's text in them stays text."""

import pickle

import pytest

from tokenloom import errors
from tokenloom.api.errors import ApiError, as_api_error
from tokenloom.api.fields import Fields
from tokenloom.inputs import checks

MESSAGE = f"<opt:bits> cannot be {errors.literal('<opt:seed>')}. Set <opt:bits=4>"


@pytest.mark.parametrize(
    "error",
    [
        errors.ArgumentError(MESSAGE, code="unknown_option", option="other"),
        errors.CheckpointError(MESSAGE).within("A file"),
        errors.OutOfMemoryError(MESSAGE),
        errors.GenerationError(MESSAGE, code="not_finite"),
        errors.TokenloomWarning(MESSAGE),
        ApiError(404, "No model", code="model_not_found", field="model"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_survives_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    "refuse",
    [
        lambda text: checks.integer("top_k", text, 0),
        lambda text: checks.known_names([text], ["top_k"]),
        lambda text: Fields({text: 1}).unsupported(text),
        lambda text: Fields({"n": text}).need("n", checks.boolean),
    ],
)
def test_a_users_text_that_spells_a_mark_is_quoted_as_it_is(refuse):
    with pytest.raises(errors.TokenloomError) as caught:
        refuse("<opt:seed>")
    error = caught.value
    for shown in (str(error), error.spelled(lambda name, value: "--flag"), str(as_api_error(error))):
        assert "<opt:seed>" in shown
    assert error.option != "seed"
