"""A real Ray cluster that aims at the loopback interface only, for tests and benchmarks.

By default Ray asks cloud metadata servers where it is, reports to a usage server, and finds its own address by way of
a public DNS server. Preventing that relies on Ray's internals, so only a version that has been checked is started.
To check another, read its `usage_lib.py`, and run the tests in a loopback-only network namespace under strace.
"""

import contextlib
import importlib.metadata
import os
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

CHECKED_VERSION = "2.61.0"


class Nodes:
    def __init__(self, cluster):
        self._cluster = cluster

    def add(self, cpus, **settings):
        # Without a count of TPUs, Ray may ask a metadata server about them.
        return self._cluster.add_node(num_cpus=cpus, node_ip_address="127.0.0.1", resources={"TPU": 0}, **settings)

    def kill(self, node):
        self._cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def cluster(head_cpus):
    """Start a head node and connect this process to it. Ray must not have been imported yet."""
    version = importlib.metadata.version("ray")
    assert version == CHECKED_VERSION, f"Ray {version} has not been checked for outside addresses"
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # this skips the metadata probes
        usage = stack.enter_context(socket.socket())
        usage.bind(("127.0.0.1", 0))  # ours, and it refuses every connection
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("RAY_") or name.lower().endswith("_proxy"))
        } | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{usage.getsockname()[1]}/",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        import ray.cluster_utils

        machines = ray.cluster_utils.Cluster()
        stack.callback(machines.shutdown)
        nodes = Nodes(machines)
        nodes.add(head_cpus, include_dashboard=False)
        stack.callback(ray.shutdown)
        ray.init(address=machines.address, _node_ip_address="127.0.0.1")
        yield nodes
