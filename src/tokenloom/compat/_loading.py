"""Loads the Tokenloom model behind a stand-in, and moves it between devices."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

from tokenloom.backends.devices import AUTO, CPU, is_gpu
from tokenloom.compat._devices import Movable, check_device, is_usable
from tokenloom.errors import ArgumentError, OutOfMemoryError
from tokenloom.inputs import checks
from tokenloom.loading.loader import load
from tokenloom.model import Model, pipeline_of

PRECISION = "TOKENLOOM_COMPAT_PRECISION"


def native_loader(exact: bool = False, **options: Any) -> Callable[..., Model]:
    """Binds `load` to `options`. The environment has the last word on the precision."""
    precision = checks.one_of(PRECISION, os.environ.get(PRECISION) or ("exact" if exact else "fast"), ("fast", "exact"))
    return functools.partial(load, precision=precision, **options)


def absolute_source(source: Any) -> Any:
    """Makes a local source absolute, so that a later move finds it from any working directory."""
    is_path = isinstance(source, str | os.PathLike) and os.path.exists(source)
    return os.path.abspath(source) if is_path else source


class PlacedModel(Movable):
    """A stand-in model that can move between devices. `native` is the Tokenloom model, which each move replaces.

    A device that is absent or too small is no error: the scripts name one whatever the machine, and run without it.
    """

    def __init__(self, loader: Callable[..., Model] | None, place: str | dict[str, str]) -> None:
        """`loader` takes `load`'s `device` or `device_map`. Without one there are no weights."""
        self._loader = loader
        self._native: Model | None = None
        self._place: str | dict[str, str] | None = None
        self._warned: set[str] = set()
        self._move(place)

    @property
    def native(self) -> Model:
        if self._native is None:
            raise ArgumentError("This model has no weights, so it cannot run. Load it without init_empty_weights")
        return self._native

    @property
    def device(self) -> str:
        """Where the model runs: for a split model, the first of its GPUs."""
        used = self._native.info.device.split("+") if self._native else []
        return next(filter(is_gpu, used), CPU)

    def eval(self) -> Self:
        return self

    def to(self, device: object) -> Self:
        if device is not None:
            self._move(check_device(device))
        return self

    def _last_logits(self, rows: Sequence[Sequence[int | None]], count: int) -> Any:
        """[rows, count, vocabulary]: the logits of the rows' last `count` positions. None is padding, and gets 0."""
        import numpy as np

        pipeline, jobs = pipeline_of(self.native), {}
        logits = np.zeros((len(rows), count, pipeline.info.vocab_size), np.float32)
        for index, row in enumerate(rows):
            if places := [place for place, id in enumerate(row[-count:]) if id is not None]:
                ids = [id for id in row if id is not None]
                jobs[pipeline.prepare_logits(ids, len(ids) - len(places))] = index, places
        pipeline.run(list(jobs))
        for job, where in jobs.items():
            logits[where] = job.logits
        return logits

    def _move(self, asked: str | dict[str, str]) -> None:
        """Loads the model again. The old one is not closed, so its streams finish and it survives a failed load."""
        if self._loader is None:
            return
        place = self._replace_absent(asked)
        if place == self._place or (self._native and self._native.info.device_map == {"": place}):
            return
        try:
            self._native = self._loader(device=place) if isinstance(place, str) else self._loader(device_map=place)
        except OutOfMemoryError as error:
            if not any(device == AUTO or is_gpu(device) for device in _devices_in(place)):
                raise
            self._warn(f"The model runs on {'the CPU' if self.device == CPU else self.device} instead. {error}")
        else:
            self._place = place
        if self._native is None:
            self._move(CPU)

    def _replace_absent(self, place: str | dict[str, str]) -> str | dict[str, str]:
        absent = {device for device in _devices_in(place) if not is_usable(device)}
        if names := " or ".join(sorted(absent - {AUTO})):
            self._warn(
                f"There is no {names} that Tokenloom can use, so the CPU runs in its place. It uses NVIDIA GPUs, "
                "through a CUDA build of PyTorch. Name 'cpu' to avoid this warning"
            )
        if isinstance(place, str):
            return CPU if absent else place
        return {part: CPU if device in absent else device for part, device in place.items()}

    def _warn(self, message: str) -> None:
        """Gives each warning once, at the caller's line."""
        if message in self._warned:
            return
        self._warned.add(message)
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            level, frame = level + 1, frame.f_back
        warnings.warn(message, stacklevel=level)


def _devices_in(place: str | dict[str, str]) -> set[str]:
    return {place} if isinstance(place, str) else set(place.values())
