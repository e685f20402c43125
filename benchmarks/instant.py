"""`rl train` with an engine and a learner that answer at once. Everything between them is real.

python -m benchmarks.instant RECIPE [key=value ...]
"""

import os
import queue
import random
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl.cli import main
from rl.engine.protocol import Output, Request, UpdateReport
from rl.orchestrator import actors

_TOKENS = random.Random(0).choices(range(4, 94), k=1 << 17)


class _Instant:
    def __init__(self, setup: Any) -> None:
        pass

    def place(self) -> dict[str, Any]:
        return {"pid": os.getpid(), "host": "127.0.0.1"}

    def check(self, stuck_s: float) -> None:
        pass


class InstantEngine(_Instant):
    def __init__(self, setup: Any) -> None:
        from rl.core.heap import settle_heap

        settle_heap()
        self._version = 0
        self._done: dict[str, queue.SimpleQueue[list[Output]]] = defaultdict(queue.SimpleQueue)

    def import_libraries(self, spec: Any) -> None:
        pass

    def start(self, spec: Any) -> str:
        return ""

    def update(self, manifest: Any, *_: Any) -> UpdateReport:
        self._version = manifest.version
        return UpdateReport(manifest.version, 0, 0, 0)

    def submit(self, client: str, requests: list[Request]) -> None:
        outputs = []
        for request in requests:
            start = request.seed % (len(_TOKENS) - request.sampling.max_new_tokens)
            ids = _TOKENS[start : start + request.sampling.max_new_tokens]
            outputs.append(Output(request.id, ids, [-1.0] * len(ids), [self._version] * len(ids), "length"))
        self._done[client].put(outputs)

    def collect(self, client: str, wait_s: float) -> list[Output]:
        outputs: list[Output] = []
        with suppress(queue.Empty):
            while True:
                outputs += self._done[client].get(not outputs, wait_s)
        return outputs


class InstantLearner(_Instant):
    def call(self, method: str, *arguments: Any) -> Any:
        if method == "export":
            Path(arguments[0]).mkdir()
        answers = {"sees": True, "build": [], "has_saved": True, "publish": (None, None)}
        return (answers | {"update": ({"tokens": 1}, 0.0), "update_and_record": ({"tokens": 1}, 0.0, {})}).get(method)

    def call_on_share(self, method: str, *share: Any) -> Any:
        """Its episodes have been fetched by now, since they are arguments."""
        return self.call(method)


if __name__ == "__main__":
    actors.CLASSES.update(engine=InstantEngine, learner=InstantLearner)
    sys.exit(main(["train", *sys.argv[1:], "guard.weights=off"]))
