"""Objects in processes of their own. Under pytest these are forked from one that has done the slow imports."""

import functools
import multiprocessing
import os
import threading
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.managers import BaseManager
from pathlib import Path
from unittest import mock

from tests import DEVICE

_ROOT = Path(__file__).parents[2]
_COMMON = ("tests.support.helpers", "transformers.models.llama.modeling_llama", "peft")
# vLLM and DeepSpeed change torch as they are imported, so each is only in the processes that would import it anyway.
_IMPORTS = {
    "plain": (*_COMMON, "rl.engine.engine", "rl.engine.transformers_backend"),
    "vllm": (*_COMMON, "rl.engine.engine", "tests.support.preload_vllm"),
    "learner": (*_COMMON, "tests.support.ranks", "deepspeed"),
}
_starting = threading.Lock()


class _Processes(BaseManager):
    pass


def _construct(factory, *arguments):
    return factory(*arguments)


_Processes.register("construct", _construct)


@contextmanager
def in_process(factory, *arguments):
    """An object in a process of its own, since vLLM and DeepSpeed each claim torch's process group."""
    # CUDA does not survive a fork, and benchmarks set numbers of threads that are read at import.
    if DEVICE == "cpu" and "PYTEST_CURRENT_TEST" in os.environ:
        manager = _forked(_kind(factory, arguments))
    else:
        manager = _Processes(ctx=multiprocessing.get_context("spawn"))
    with manager:
        yield manager.construct(factory, *arguments)


def _kind(factory, arguments):
    if any(base.__name__ == "LearnerRank" for base in getattr(factory, "__mro__", ())):
        return "learner"
    if any(getattr(argument, "backend", None) == "vllm" for argument in arguments):
        return "vllm"
    return "plain"


def _forked(kind):
    manager = _Processes(ctx=multiprocessing.get_context("forkserver"))
    # multiprocessing knows only one fork server, so ours stands in for it during this start.
    with _starting, mock.patch.object(forkserver, "connect_to_new_process", _server(kind).connect_to_new_process):
        manager.start(_adopt_environment, (dict(os.environ),))
    return manager


@functools.cache
def _server(kind):
    """It ends with this process."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(list(_IMPORTS[kind]))
    # It gets neither this process's `sys.path` nor, after a test's chdir, the root as its folder.
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path, DS_ACCELERATOR="cpu"):
        server.ensure_running()
    return server


def _adopt_environment(variables):
    """The server's is that of the first test which used it."""
    os.environ.update(variables)
