"""Times updates of 1 GB from two ranks to an engine's verified buffer, with whichever `rl` is on the path.

`benchmarks.update` runs this. Its argument holds the receiver's settings as JSON, and it prints the seconds.
"""

import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import rl.weights
from rl.weights.layout import Layout
from rl.weights.publisher import Publisher
from rl.weights.receiver import Receiver

# The baseline may be from before the manifest got its name. Its path is checked, since an import would fall through.
if (Path(rl.weights.__file__).parent / "manifest.py").exists():
    from rl.weights.manifest import Part, WeightManifest
else:
    from rl.weights.release import Part
    from rl.weights.release import Release as WeightManifest

_SECRET = bytes(32)
_LAYOUT = Layout.of([(f"tensor-{index}", (3125, 2500)) for index in range(64)], torch.bfloat16)
_CHANGED = 0.03
_WARM_UP, _TIMED = 3, 3  # The first ones allocate memory, and let `deltas: auto` try both ways.
_rank: dict[str, Any] = {}


def _start(index: int) -> None:
    torch.manual_seed(index)
    torch.set_num_threads(1)  # As two ranks on two cores have.
    slots, weights = _LAYOUT.share(index, 2), (0.02 * torch.randn(3125, 2500)).bfloat16()
    tensors = {slot.name: weights.roll(at) for at, slot in enumerate(slots)}
    _rank.update(slots=slots, tensors=tensors, publisher=Publisher("127.0.0.1", _SECRET))


def _train() -> None:
    """Moves some elements to a neighbouring value, as a small step does."""
    steps = ((torch.rand(3125, 2500) < _CHANGED) * (2 * torch.randint(2, (3125, 2500)) - 1)).short()
    for tensor in _rank["tensors"].values():
        tensor.view(torch.int16).add_(steps)


def _publish() -> Part:
    return _rank["publisher"].publish(_rank["slots"], _rank["tensors"].items())


def main() -> None:
    spawn, receiver, times = multiprocessing.get_context("spawn"), Receiver(_SECRET, **json.loads(sys.argv[1])), []
    with ProcessPoolExecutor(1, spawn, _start, (0,)) as first, ProcessPoolExecutor(1, spawn, _start, (1,)) as second:

        def on_both(work: Any) -> tuple[Any, ...]:
            return tuple(result.result(300) for result in [first.submit(work), second.submit(work)])

        for version in range(_WARM_UP + _TIMED):
            on_both(_train)
            began = time.perf_counter()
            receiver.fetch(WeightManifest(version, _LAYOUT, on_both(_publish)))
            times.append(time.perf_counter() - began)
    print(sum(times[_WARM_UP:]) / _TIMED)


if __name__ == "__main__":
    main()
