"""The dictionary that the scripts use for configs, statistics and encodings."""

from typing import Any


class AttrDict(dict[str, Any]):
    """A dictionary whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class ModelOutput(AttrDict):
    """As in Transformers, an index or a slice selects among the values that are not None."""

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            return super().__getitem__(key)
        return tuple(value for value in self.values() if value is not None)[key]
