"""A Ray cluster of several nodes, all on this machine's loopback."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tokenloom.batch.cluster import private_environment


class Cluster(NamedTuple):
    address: str
    raylets: list[int]  # each node's process, the head's first
    environment: dict[str, str]  # for a process that joins it


@contextmanager
def one_core_nodes(count: int) -> Iterator[Cluster]:
    """Starts the nodes in another process, since Ray reads its environment when it is imported."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = {**os.environ, **private_environment(Path(folder)), "RAY_AUTH_MODE": "token"}
        command = [sys.executable, "-P", __file__, str(count), folder]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
            assert keeper.stdout is not None
            address, raylets = json.loads(next(line for line in keeper.stdout if line.startswith(b'["')))
            yield Cluster(address, raylets, environment)


def _keep(count: int, folder: str) -> None:
    """Keeps the nodes running until standard input closes."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        size = {"num_cpus": 1, "object_store_memory": 200_000_000, "dashboard_agent_listen_port": 0}
        nodes = [cluster.add_node(**size, include_dashboard=False, temp_dir=folder)]
        nodes += [cluster.add_node(**size) for _ in range(count - 1)]
        print(
            json.dumps([cluster.address, [node.all_processes["raylet"][0].process.pid for node in nodes]]), flush=True
        )
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _keep(int(sys.argv[1]), sys.argv[2])
