"""The options of `load`, and the checks on them that need neither the model nor its devices."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tokenloom import _native
from tokenloom.backends.devices import AUTO, CPU, DISK
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW
from tokenloom.errors import ArgumentError, TokenloomWarning
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import parse_bytes
from tokenloom.loading.sources import Source
from tokenloom.model import Model
from tokenloom.system import cores, host

ONLY_NATIVE = "Models that embed or rerank run only on the native back end. Leave <opt:backend> unset"
_INTEGERS: dict[str, tuple[int, int | None]] = {
    "bits": (2, 32),
    "group_size": (WHOLE_ROW, None),
    "context_length": (1, _native.MAX_SIZE),
    "cache_bytes": (1, None),
    "cache_bits": (1, None),
    "disk_cache_bytes": (1, None),
}


@dataclass
class LoadOptions:
    """The arguments of `load`, which takes its signature from these fields. Making one checks and normalises them."""

    source: Source
    _: KW_ONLY
    weights_file: Source | None = None
    adapter: Source | None = None
    adapters: Mapping[str, Source] | None = None
    revision: str | None = None
    precision: str = "fast"
    bits: int | None = None
    group_size: int | None = None
    threads: int | None = None
    device: str = CPU
    device_map: Mapping[Any, Any] | None = None
    max_memory: Mapping[Any, int | str] | None = None
    backend: str | None = None
    context_length: int | None = None
    cache_bytes: int | None = None
    cache_bits: int | None = None
    disk_cache: Source | None = None
    disk_cache_bytes: int | None = None
    chat_template: str | None = None
    speculate: bool = True
    draft_model: Source | Model | None = None
    ignore_own_code: bool = False

    def __post_init__(self) -> None:
        self.exact = checks.one_of("precision", self.precision, ("fast", "exact")) == "exact"
        if self.backend is not None:
            checks.one_of("backend", self.backend, ("native", "torch", "transformers"))
        self.device = _device_name("device", self.device, AUTO)
        self.device_map = None if self.device_map is None else _device_map(self.device_map, self.device)
        self.budgets = {} if self.max_memory is None else _budgets(self.max_memory)  # bytes, by device
        self.needs_room = False  # to fail, and not map the weights or cut the cache: its caller can free memory
        self.reclaimable: dict[str, int] = {}  # by device. The longest text is then as if that were free
        self.thread_count = check_threads(self.threads)
        for name, bounds in _INTEGERS.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, value, *bounds))
        if self.cache_bits not in (None, 8, 16, 32):
            checks.refuse("cache_bits", self.cache_bits, "8, 16 or 32")
        if self.chat_template is not None and "{" not in checks.text("chat_template", self.chat_template):
            checks.refuse("chat_template", self.chat_template, "the text of a Jinja template")
        if self.disk_cache is not None:
            checks.path("disk_cache", self.disk_cache)
        elif self.disk_cache_bytes is not None:
            raise ArgumentError("<opt:disk_cache_bytes> needs <opt:disk_cache>, the folder that it limits")
        if self.adapters is not None:
            _check_adapters(self.adapters)
        checks.boolean("speculate", self.speculate)
        checks.boolean("ignore_own_code", self.ignore_own_code)
        if not isinstance(self.draft_model, str | os.PathLike | Model | None):
            checks.refuse("draft_model", self.draft_model, "a path, a hub id or a Model")

    def context_window(self, own: int, extends: bool, longest: int) -> int:
        """Returns the window to run with: `context_length` if the model allows it, and by default its `own`.

        `extends` says whether the model can run past `own` at all, and `longest` how far its RoPE scaling reaches.
        """
        if (asked := self.context_length) is None:
            return min(own, _native.MAX_SIZE)
        if asked > own and not extends:
            raise ArgumentError(f"<opt:context_length> is {asked}, but this model has learned only {own} positions")
        if asked > (longest := max(own, longest)):
            message = f"<opt:context_length> {asked} is past this model's window of {longest}: expect worse text there"
            warnings.warn(TokenloomWarning(message), stacklevel=5)
        return asked


def check_threads(threads: object) -> int:
    """Returns the number of threads to use, by default one for each usable performance core."""
    if threads is None:
        return min(cores.performance_cores(), host.usable_cpus(), _native.MAX_THREADS)
    return checks.integer("threads", threads, 1, _native.MAX_THREADS)


def check_group_size(size: int) -> int:
    if size != WHOLE_ROW and (not size or size % GROUP_MULTIPLE):
        checks.refuse("group_size", size, f"a multiple of {GROUP_MULTIPLE}, or -1 for whole rows")
    return size


def _check_adapters(adapters: object) -> None:
    if not isinstance(adapters, Mapping):
        checks.refuse("adapters", adapters, "a mapping from names to folders or hub ids")
    for name in adapters:
        if not checks.text("a name in <opt:adapters>", name):
            checks.refuse("a name in <opt:adapters>", name, "one or more characters")


def _device_name(name: str, value: object, *others: str) -> str:
    """Spells a string, a GPU's number or a torch.device as "cpu", "cuda:N" or one of `others`."""
    text = str(value) if type(value) is not int or abs(value) < 1000 else ""
    if text in (CPU, *others):
        return text
    if not (match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,3})", text)):
        checks.refuse(name, value, f"{', '.join(map(repr, (CPU, *others)))}, 'cuda' or 'cuda:N'")
    return f"cuda:{int(match[1] or 0)}"


def _device_map(given: object, device: str) -> dict[object, str]:
    """Checks a map's devices. Its keys are checked in `placement`, against the model's layers."""
    if not isinstance(given, Mapping):
        checks.refuse("device_map", given, "a mapping such as {'0-15': 'cuda:0', '': 'cpu'} (or set <opt:device>)")
    if device != CPU:
        raise ArgumentError(
            f"<opt:device> is {device!r}, and <opt:device_map> also says where the model goes. Give only one"
        )
    return {key: _device_name(f"<opt:device_map>[{key!r}]", value, DISK) for key, value in given.items()}


def _budgets(max_memory: object) -> dict[str, int]:
    if not isinstance(max_memory, Mapping) or not max_memory:
        checks.refuse("max_memory", max_memory, "a mapping such as {'cuda:0': '6GB', 'cpu': '16GB'}")
    budgets = {}
    for key, size in max_memory.items():
        device = _device_name("a key of <opt:max_memory>", key)
        if device in budgets:
            raise ArgumentError(f"<opt:max_memory> names {device} twice")
        if isinstance(size, str) and (size := parse_bytes(size)) is None:
            checks.refuse(f"<opt:max_memory>[{key!r}]", max_memory[key], "a size such as '6GB' or '500MiB'")
        budgets[device] = checks.integer(f"<opt:max_memory>[{key!r}]", size, 0)
    return budgets
