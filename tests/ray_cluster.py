"""Runs a Ray cluster of two nodes on loopback until stdin closes. Prints how to reach it."""

import json
import os
import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage statistics off, this server queries cloud metadata services.
assert Node.start_api_server
Node.start_api_server = lambda *_, **__: None

cluster = Cluster()
try:
    for name in ("first", "second"):
        options = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
        cluster.add_node(node_ip_address="127.0.0.1", resources={name: 9}, **options)
    print(json.dumps([cluster.address, os.environ.get("RAY_AUTH_MODE", "disabled")]), flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
