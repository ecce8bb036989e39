"""The models that a server holds: which one a name means, and when each is loaded and unloaded."""

import asyncio
import gc
import logging
import time
import warnings
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from operator import attrgetter

from tokenloom.api.errors import ApiError, as_api_error
from tokenloom.api.interface import ModelCard, ServedModel
from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.backends.devices import CPU
from tokenloom.engine.engine import MEMORY_CHECK_SECONDS, Engine
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.errors import OutOfMemoryError, TokenloomError
from tokenloom.loading.loader import load_pipeline
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.preview import Preview, preview
from tokenloom.model import Model, pipeline_of
from tokenloom.server.config import MAX_BODY_BYTES, MAX_PICTURE_BODY_BYTES, ServerConfig
from tokenloom.server.naming import name_key
from tokenloom.system import host
from tokenloom.text.codec import Codec

_USED = attrgetter("used")
_log = logging.getLogger("tokenloom.server")


class _Need(Enum):
    """What a model asks of the memory, from most to least."""

    AS_ALONE = auto()  # a cache for as long a text as with no other model loaded
    USUAL = auto()  # its weights in memory, and a cache for a text of 8,192 tokens
    ANY = auto()


class _Slot:
    """One model, loaded or not. Only the event loop changes it once the server runs."""

    def __init__(self, name: str, options: LoadOptions) -> None:
        self.name = name
        self.options = options
        self.preview: Preview | None = None  # None while its files cannot be read
        self.model: Model | None = None
        self.users = 0  # requests that run on it, or wait for it to load
        self.used = 0.0
        self.failed_alone = False  # for want of memory, so unloading others would not help
        self.loading: asyncio.Task[ApiError | None] | None = None
        self.leaving: asyncio.Event | None = None  # new requests wait for it, so that the model becomes idle

    @cached_property
    def _own_codec(self) -> Codec:
        assert self.preview is not None
        return self.preview.files.read_codec(template=self.options.chat_template)

    def card(self, adapter: str | None = None) -> ModelCard:
        known, loaded = self.preview, pipeline_of(self.model).with_adapter(adapter) if self.model else None
        assert known is not None
        return ModelCard(
            name=adapter or self.name,
            modified=known.modified,
            file_bytes=known.file_bytes,
            format=known.format,
            family=known.family,
            parameters=known.parameters,
            bits=known.bits,
            context_length=loaded.info.usable_context_length if loaded else known.context_length,
            read_codec=lambda: loaded.codec if loaded else self._own_codec,
            capabilities=known.capabilities,
            parent=self.name if adapter else None,
            loaded=loaded,
        )


class ServedModels:
    """A `Catalog` whose models share one thread pool and the memory. A request's name is only ever looked up here.

    A lone model stays loaded. Of several, each is loaded by its first request, one at a time, and the least recently
    used make room for it.
    """

    def __init__(self, models: Mapping[str, LoadOptions], config: ServerConfig) -> None:
        self._slots = [_Slot(name, options) for name, options in models.items()]
        self._names = {
            name_key(adapter or slot.name): (slot, adapter)
            for slot in self._slots
            for adapter in (None, *(slot.options.adapters or ()))
        }
        self._any_name = len(self._names) == 1 and not config.served_name
        self._policy = SchedulingPolicy(prefill_chunk=config.prompt_chunk)
        self._runtime = Runtime(self._slots[0].options.thread_count, choose_isa())
        self._turn = asyncio.Lock()  # to load or unload
        self._released = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    def start(self) -> dict[str, TokenloomError]:
        """Reads every model's headers, and loads a lone one. Returns the failures, or raises the first if all fail."""
        failures = {}
        for slot in self._slots:
            try:
                with warnings.catch_warnings(action="ignore"):  # loading gives them
                    slot.preview = preview(slot.options, self._runtime)
            except TokenloomError as error:
                failures[slot.name] = error
        if len(failures) == len(self._slots):
            raise next(iter(failures.values()))
        if len(self._slots) == 1:
            self._slots[0].model = self._load(self._slots[0], _Need.ANY)
        return failures

    def close(self) -> None:
        for model in self._loaded():
            model.close()

    @property
    def body_limit(self) -> int:
        reads_pictures = any(slot.preview and "vision" in slot.preview.capabilities for slot in self._slots)
        return MAX_PICTURE_BODY_BYTES if reads_pictures else MAX_BODY_BYTES

    def engines(self) -> list[Engine]:
        return [pipeline_of(model).engine for model in self._loaded()]

    def cards(self) -> list[ModelCard]:
        return [slot.card(adapter) for slot, adapter in self._names.values() if slot.preview]

    def card(self, name: str) -> ModelCard:
        slot, adapter = self._find(name)
        if slot.preview is None:
            raise ApiError(500, f"The files of {slot.name!r} cannot be read. A request to it says why")
        return slot.card(adapter)

    @asynccontextmanager
    async def serving(self, name: str | None, tenant: str | None) -> AsyncIterator[ServedModel]:
        """Keeps the model that `name` means loaded until the block ends."""
        slot, adapter = self._find(name)
        self._watcher = self._watcher or asyncio.create_task(self._watch_memory())
        asked = time.monotonic()
        while slot.leaving:
            await slot.leaving.wait()
        slot.users += 1
        try:
            while slot.model is None:
                slot.loading = slot.loading or asyncio.create_task(self._bring_in(slot))
                if failure := await asyncio.shield(slot.loading):
                    raise failure
            yield ServedModel(slot.model, adapter or slot.name, tenant, adapter, time.monotonic() - asked)
        finally:
            slot.users -= 1
            slot.used = time.monotonic()
            self._released.set()

    def _loaded(self) -> list[Model]:
        return [model for slot in self._slots if (model := slot.model)]

    def _find(self, name: str | None) -> tuple[_Slot, str | None]:
        if name and (found := self._names.get(name_key(name))):
            return found
        if self._any_name or (not name and len(self._slots) == 1):
            return self._slots[0], None
        names = ", ".join(repr(adapter or slot.name) for slot, adapter in self._names.values())
        if not name:
            message = f"model is required. This server has {names:.1000}"
            raise ApiError(400, message, code="missing_required_parameter", field="model")
        message = f"There is no model {name!r:.200} here. This server has {names:.1000}"
        raise ApiError(404, message, code="model_not_found", field="model")

    async def _bring_in(self, slot: _Slot) -> ApiError | None:
        """Loads a model, unless its requests have all hung up by its turn. Returns why it could not."""
        try:
            async with self._turn:
                await self._fit(slot)
        except Exception as error:
            cause = as_api_error(error)
            message = f"The model {slot.name!r} could not be loaded. {cause}"
            _log.error("%s", message)
            return ApiError(503 if cause.status == 503 else 500, message)
        finally:
            slot.loading = None
        return None

    async def _fit(self, slot: _Slot) -> None:
        """Loads a model, and unloads others only if that can help. Only idle ones go for the sake of a longer cache."""
        need = _Need.AS_ALONE
        while slot.users and slot.model is None:
            others = bool(self._loaded())
            try:
                slot.model = await asyncio.to_thread(self._load, slot, need if others else _Need.ANY)
                slot.failed_alone = False
            except OutOfMemoryError as error:
                slot.failed_alone |= not others
                helps = not (slot.failed_alone or (error.missing and error.missing[1] > self._taken(error.missing[0])))
                if helps and (need is not _Need.AS_ALONE or self._longest_idle()):
                    await self._make_room(slot)
                elif others and need is not _Need.ANY:
                    need = _Need(need.value + 1)
                else:
                    raise

    def _load(self, slot: _Slot, need: _Need) -> Model:
        slot.preview = slot.preview or preview(slot.options, self._runtime)
        budgets = slot.options.budgets
        left = {device: max(size - self._taken(device), 0) for device, size in budgets.items()}
        options = replace(slot.options, max_memory=left or None)
        options.needs_room = need is not _Need.ANY
        if need is _Need.AS_ALONE:
            devices = {device for model in self._loaded() for device in model.info.device.split("+")}
            # With no budget, the CPU's caches count only as far as they are used, and are given back when it is short.
            options.reclaimable = {each: self._taken(each, each != CPU or each in budgets) for each in devices}
        pipeline = load_pipeline(options, self._runtime)
        pipeline.engine.set_policy(self._policy)
        return Model(pipeline)

    def _taken(self, device: str, with_caches: bool = True) -> int:
        """The most that the loaded models may take of a device's budget. A split one counts whole on each."""
        infos = [model.info for model in self._loaded() if device in model.info.device.split("+")]
        return sum(info.weight_bytes + with_caches * info.cache_bytes for info in infos)

    def _longest_idle(self) -> _Slot | None:
        return min((slot for slot in self._slots if slot.model and not slot.users), key=_USED, default=None)

    async def _make_room(self, wanted: _Slot) -> None:
        """Unloads a model. If all are busy, one takes no new requests, and the first to become idle goes."""
        held_back = min((slot for slot in self._slots if slot.model), key=_USED)
        held_back.leaving = leaving = asyncio.Event()
        try:
            while wanted.users and not self._longest_idle():
                self._released.clear()
                await self._released.wait()
        finally:
            held_back.leaving = None
            leaving.set()
        if wanted.users and (idle := self._longest_idle()):
            await self._unload(idle)

    async def _unload(self, slot: _Slot) -> None:
        model, slot.model = slot.model, None
        assert model is not None
        await asyncio.to_thread(model.close)
        del model
        gc.collect()

    async def _watch_memory(self) -> None:
        """While other programs leave the machine short, frees cached pages, and of several models the idle ones."""
        while True:
            await asyncio.sleep(MEMORY_CHECK_SECONDS)
            if not host.is_short_of_memory():
                continue
            async with self._turn:
                slot = self._longest_idle()
                if slot and len(self._slots) > 1 and time.monotonic() - slot.used > MEMORY_CHECK_SECONDS:
                    await self._unload(slot)
                for engine in self.engines():
                    await asyncio.to_thread(engine.shed_memory)
