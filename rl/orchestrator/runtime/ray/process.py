"""Setting up the process that Ray gives an actor."""

import faulthandler
import logging
import os
import sys
from dataclasses import dataclass, field

import psutil
import ray

from rl.core.errors import refuse_breakpoint
from rl.core.heap import hurry_start
from rl.core.secrets import ScrubbedFile, hide
from rl.orchestrator.runtime.actor import Setup


@dataclass(frozen=True)
class RaySetup(Setup):
    """`paths` are the driver's, from which its script may have imported a plugin."""

    environment: dict[str, str] = field(repr=False)
    hidden: dict[str, bool] = field(repr=False)
    paths: list[str]
    in_callers_process = False

    def prepare_process(self) -> str:
        hurry_start()
        os.environ.update(self.environment)
        hide(self.hidden)
        sys.path += [path for path in self.paths if path not in sys.path]
        self._send_output_to_log()
        if os.environ.get("PYTHONBREAKPOINT") != "0" and "RAY_DEBUG" not in os.environ:
            os.environ.pop("PYTHONBREAKPOINT", None)  # Ray's would wait for a connection, and say so only in a log.
            sys.breakpointhook = refuse_breakpoint

        host = ray.util.get_node_ip_address()
        # Left to themselves, gloo and NCCL may pick an interface that other nodes cannot reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        return host

    def _send_output_to_log(self) -> None:
        # On a node that cannot see the run's folder, output stays in Ray's own logs.
        if self.log.parent.is_dir():
            with self.log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        sys.stdout = sys.stderr = ScrubbedFile(2)
        faulthandler.enable()
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s", force=True)

    def has_spare_memory(self) -> bool:
        """Counted as Ray does when it ends workers for lack of memory."""
        from ray._common.utils import get_system_memory
        from ray._private.utils import get_used_memory

        return get_used_memory() < get_system_memory() * 2 / 3
