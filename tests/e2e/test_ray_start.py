"""Ray on a machine that is too busy for its daemons to come up in time."""

import sys

from tests.support.runs import Started

# The daemons really start, and then Ray gives up on them with the error that it raises after 30 s.
SCRIPT = """
import psutil, ray
from ray._private.node import Node
import rl
from rl.orchestrator.runtime.ray import cluster

start, failures = Node.start_ray_processes, [True, True, False]

def slow(node):
    start(node)
    if failures.pop(0):
        raise Exception("The current node timed out during startup.")

Node.start_ray_processes = slow
cluster._START_TRIES = 1
try:
    cluster.connect_to_ray().__enter__()
except rl.RunError as error:
    print(error)
cluster._START_TRIES = 2
with cluster.connect_to_ray() as found:
    print("Up at", found.host, "with", ray.get(ray.remote(lambda: 7).remote(), timeout=100))
print("Left:", psutil.Process().children(recursive=True))
"""


def test_a_slow_start_is_tried_again_and_then_explained(tmp_path):
    with Started([sys.executable, "-c", SCRIPT], tmp_path) as script:
        assert script.process.wait(300) == 0 and not script.processes(), script.output
    assert "timed out during startup.\nThe machine may be too busy" in script.output
    assert "Up at 127.0.0.1 with 7" in script.output and "Left: []" in script.output, script.output
