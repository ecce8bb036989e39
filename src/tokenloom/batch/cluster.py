"""Runs a job's rows on Ray Data. Ray places the actors and moves the data; only this process touches the files."""

import contextlib
import importlib.util
import logging
import os
import pickle
import site
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.batch.identity import Identity, differing, model_digests, release
from tokenloom.batch.parquet import INSTALL_RAY
from tokenloom.batch.records import Row, RowResult
from tokenloom.batch.runner import RowRunner, RunnerConfig, VectorRunner, runner_for
from tokenloom.errors import ArgumentError, CheckpointError, GenerationError, TokenloomError, TokenloomWarning
from tokenloom.inputs import checks
from tokenloom.loading.sources import is_local
from tokenloom.system import host

LOCAL = "local"

_CHUNK_ROWS = 64
_CHUNKS_AT_ONCE = 4  # in one actor, where they share steps: the next keeps the batch full while one's last rows end
_PASS_CHUNKS = 8192  # given to Ray at a time. Each pass starts its own actors
_PASS_BYTES = 128 * 2**20
_ATTEMPTS = 3  # in a row, with no result
_PATHS = ("weights_file", "adapter", "draft_model")


class PoolSize(NamedTuple):
    workers: int
    threads: int
    gpus: int  # for each worker, as `threads` is


def check_usable(address: str) -> None:
    if not address or "://" in address:  # Ray Data does not run over Ray Client
        checks.refuse("--ray", address, "local, auto, or the head's HOST:PORT as seen from a node of the cluster")
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise ArgumentError(f"--ray needs Ray Data. {INSTALL_RAY}")


def private_environment(folder: Path) -> dict[str, str]:
    """Returns the variables for a cluster that keeps to this machine: on loopback, and with no usage reports.

    Even then, Ray's head asks the clouds' metadata addresses where it runs, unless its home folder says.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),  # or Ray keeps one in that folder, where the actors do not look
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        settings: dict[str, Any] = {}
        environment = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}  # it prints a stack on SIGTERM
        if address == LOCAL:
            environment |= private_environment(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            home = {"env_vars": {"HOME": str(Path.home())}}
            settings = {"num_cpus": host.usable_cpus(), "include_dashboard": False, "runtime_env": home}
        with _environment(environment), warnings.catch_warnings(action="ignore"):
            import ray.data

            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **settings)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise ArgumentError(f"Cannot join the Ray cluster at {address!r}: {error}") from None
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_max_block_size = None
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        yield


def wants_gpu(loading: Mapping[str, Any], nodes: Sequence[Mapping[str, float]]) -> bool:
    places = f"{loading.get('device')} {loading.get('device_map')}"
    return "cuda" in places or ("auto" in places and any(node.get("GPU") for node in nodes))


def choose_pool_size(
    nodes: Sequence[Mapping[str, float]], workers: int | None, threads: int | None, gpu: bool
) -> PoolSize:
    """Sizes the actor pool. By default a worker has the CPUs of the smallest node, or one GPU and its share of them."""

    def fitting(cpus: int) -> int:
        return sum(int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if gpu else 2**31)) for node in nodes)

    if not fitting(1):
        raise ArgumentError(f"The cluster has no node with {'a GPU and ' if gpu else ''}a CPU. Add one")
    if threads is None:
        useful = sum(node.get("CPU", 0) >= 1 for node in nodes)
        wanted = workers or (fitting(1) if gpu else useful)
        most = int(max(node.get("CPU", 0) for node in nodes))
        if not (workers or gpu):
            most = int(min(node["CPU"] for node in nodes if node.get("CPU", 0) >= 1))
        threads = next((cpus for cpus in range(most, 0, -1) if fitting(cpus) >= wanted), 1)
    if fitting(checks.integer("threads", threads, 1)) < (workers or 1):
        raise ArgumentError(
            f"The cluster has room for {fitting(threads)} workers of {threads} CPUs, not {workers or 1}. "
            "Lower --workers or --threads"
        )
    return PoolSize(workers or fitting(threads), threads, int(gpu))


def _nodes() -> list[Mapping[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _absolute(name: Any) -> Any:
    """Makes a path absolute, since an actor has another current folder. A hub id is left as it is."""
    return os.path.abspath(os.path.expanduser(name)) if is_local(name) else name


def run(
    config: RunnerConfig,
    identity: Identity,
    rows: Iterator[Row],
    count: int,
    workers: int | None,
    note: Callable[[str], None],
) -> Generator[list[RowResult], None, None]:
    """Yields results in order. When a worker or its node dies, the remaining nodes get the unfinished chunks.

    Ray's own restarts would wait for ever for the resources of a node that does not come back.
    """
    import ray

    nodes = _nodes()
    gpu = wants_gpu(config.loading, nodes)
    sizing = choose_pool_size(nodes, workers, config.loading.get("threads"), gpu)
    note(f"Ray: {sizing.workers} {'worker' if sizing.workers == 1 else 'workers'}, each with threads={sizing.threads}.")
    paths = {name: _absolute(config.loading[name]) for name in _PATHS if name in config.loading}
    config = replace(
        config, model=_absolute(config.model), loading={**config.loading, **paths, "threads": sizing.threads}
    )
    size = max(1, min(_CHUNK_ROWS, count // (4 * _CHUNKS_AT_ONCE * sizing.workers)))
    while chunks := _take_chunks(rows, size):
        done = failures = 0
        while done < len(chunks):
            try:
                for results in _execute(config, identity, chunks[done:], sizing):
                    done, failures = done + 1, 0
                    yield results
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                if (failures := failures + 1) == _ATTEMPTS:
                    raise GenerationError(f"Ray failed {_ATTEMPTS} times in a row: {reason}") from None
                warnings.warn(f"A worker was lost, so its rows are run again. Ray said: {reason}", stacklevel=2)
                fitting = choose_pool_size(_nodes(), None, sizing.threads, gpu).workers
                sizing = sizing._replace(workers=min(workers or fitting, fitting))


def _take_chunks(rows: Iterator[Row], size: int) -> list[bytes]:
    chunks, total = list[bytes](), 0
    while len(chunks) < _PASS_CHUNKS and total < _PASS_BYTES and (chunk := list(islice(rows, size))):
        chunks.append(pickle.dumps(chunk))
        total += len(chunks[-1])
    return chunks


def _execute(
    config: RunnerConfig, identity: Identity, chunks: list[bytes], sizing: PoolSize
) -> Iterator[list[RowResult]]:
    import pyarrow as pa
    import ray.data

    pool = ray.data.ActorPoolStrategy(
        size=min(sizing.workers, len(chunks)),
        max_tasks_in_flight_per_actor=_CHUNKS_AT_ONCE,
        max_concurrent_calls_per_actor=_CHUNKS_AT_ONCE,
        enable_true_multi_threading=True,
    )
    dataset = ray.data.from_blocks([pa.table({"rows": [chunk]}) for chunk in chunks]).map_batches(
        Worker,
        fn_constructor_args=(config, identity),
        batch_size=1,
        compute=pool,
        num_cpus=sizing.threads,
        num_gpus=sizing.gpus,
        max_restarts=0,
    )
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for data in batch["outcome"].to_pylist():
            outcome, notices = pickle.loads(data)
            for notice in notices:
                warnings.warn(TokenloomWarning(f"On a worker: {notice}"), stacklevel=2)
            if isinstance(outcome, Exception):
                raise outcome.within("On a worker") if isinstance(outcome, TokenloomError) else outcome
            yield outcome


class Worker:
    """The actor. For each pickled list of rows it returns, also pickled, their results or the reason to stop."""

    def __init__(self, config: RunnerConfig, identity: Identity) -> None:
        self._runner: RowRunner | VectorRunner | Exception
        try:
            with warnings.catch_warnings(record=True) as caught:
                _check_same(config, identity)
                self._runner = runner_for(config)
        except (TokenloomError, MemoryError) as error:  # raised from here, it would arrive as a dead actor's traceback
            self._runner = error
        self._notices = [getattr(each.message, "marked", str(each.message)) for each in caught]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[bytes]]:
        return {"outcome": [pickle.dumps((self._run(rows), self._notices)) for rows in batch["rows"]]}

    def _run(self, rows: bytes) -> object:
        if isinstance(self._runner, Exception):
            return self._runner
        try:
            return [result for ready in self._runner.run(pickle.loads(rows)) for result in ready]
        except (TokenloomError, MemoryError) as error:
            return error


def _check_same(config: RunnerConfig, identity: Identity) -> None:
    if release() != identity.release:
        raise ArgumentError(f"it has Tokenloom {release()}, and this machine has {identity.release}. Install the same")
    if names := differing(model_digests(config.model, config.loading), identity.model):
        raise CheckpointError(f"{config.model} differs from this machine's copy in its {', '.join(names)}")
