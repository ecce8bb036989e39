"""A model as the APIs see it."""

import time

from tokenloom.api.errors import ApiError
from tokenloom.model import Model, pipeline_of


class ServedModel:
    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.pipeline = pipeline_of(model)
        self.name = name
        self.created = int(time.time())

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"There is no model {name!r:.200} here. This server has {self.name!r}"
            raise ApiError(404, message, code="model_not_found", field="model")
