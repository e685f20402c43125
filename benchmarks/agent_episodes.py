"""What an agent's episode costs as its calls grow from 5 to 50, and its context to 64k tokens. The engine is instant.

python -m benchmarks.agent_episodes [MODEL]

Only the model's tokenizer and chat template are used. Times are CPU time.
"""

import io
import pickle
import sys
import time
import timeit
import tracemalloc
from collections import defaultdict
from statistics import fmean, median

from benchmarks.measure import rounds
from rl.core.groups import pack_and_summarise, unpack
from rl.core.sequences import Sequence
from rl.core.types import Rollout, Score, Span
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.spans import SpanLocator
from rl.runs.storage.episodes import write_episodes
from rl.runs.storage.pending import encode_group
from tests.support.long_episodes import Script

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def file_of(rollout: Rollout, compact: bool) -> bytes:
    file = io.BytesIO()
    write_episodes(file, [({}, rollout)], compact)
    return file.getvalue()


def whole_way(script: Script) -> dict[str, float]:
    """The milliseconds of each part of an episode's way from the environment to the learner and the disk."""
    marks = [time.process_time()]
    rollout = script.play()
    marks.append(time.process_time())
    packed, _ = pack_and_summarise([rollout])
    unpack(packed)  # As the grader does.
    Sequence.of_calls(unpack(packed)[0].trained_calls)
    marks.append(time.process_time())
    file_of(unpack(packed)[0], compact=True)
    marks.append(time.process_time())
    parts = {"playing": (0, 1), "passing on": (1, 2), "writing, compact": (2, 3), "all three": (0, 3)}
    return {f"ms, {name}": 1000 * (marks[end] - marks[start]) for name, (start, end) in parts.items()}


def sizes(script: Script) -> dict[str, float]:
    tracemalloc.start()
    whole_way(script)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    requests = []
    rollout = script.play(lambda context: requests.append(len(pickle.dumps(context))))
    packed, summaries = pack_and_summarise([rollout])
    tokens = rollout.episode.calls[-1].view.length
    return {
        "tokens": tokens,
        "bytes a token in transit": len(packed) / tokens,
        "bytes to the driver": len(pickle.dumps(summaries)),
        "kB of memory at the peak": peak / 1000,
        "kB in a checkpoint": len(encode_group([rollout])) / 1000,
        "kB on disk, compact": len(file_of(rollout, compact=True)) / 1000,
        "kB on disk, full": len(file_of(rollout, compact=False)) / 1000,
        "kB of contexts to the engine": sum(requests) / 1000,
    }


def long_reply(model: ModelFiles, renderer: Renderer) -> dict[str, float]:
    """Milliseconds for one reply of 8k tokens, to a prompt as long."""
    rollout, locator = Script(renderer, 1, 2 * 8192).play(), SpanLocator(model)
    width = len(rollout.episode.calls[0].text) // 40
    rollout.scores = {"steps": Score(1.0, spans=[Span(1.0, n * width, (n + 1) * width) for n in range(40)])}
    works = {
        "finding 40 spans": lambda: locator.locate([rollout]),
        "writing it in full": lambda: file_of(rollout, compact=False),
        "encoding it for a checkpoint": lambda: encode_group([rollout]),
    }
    return {
        name: 1000 * median(timeit.repeat(work, timer=time.process_time, number=1, repeat=9))
        for name, work in works.items()
    }


def main() -> None:
    model = ModelFiles.find(sys.argv[1] if len(sys.argv) > 1 else _MODEL)
    renderer = Renderer(model)
    scripts = [Script(renderer, calls) for calls in (5, 50)]
    scripts[0].play()  # The template is probed at first use.
    times = [defaultdict[str, list[float]](list) for _ in scripts]
    for _ in rounds(15):
        for script, own in zip(scripts, times, strict=True):
            # Samples of equal length, so that other processes disturb both alike.
            repeats = [whole_way(script) for _ in range(50 // len(script.replies))]
            for name in repeats[0]:
                own[name].append(fmean(repeat[name] for repeat in repeats))
    few, many = (
        sizes(script) | {name: median(values) for name, values in own.items()}
        for script, own in zip(scripts, times, strict=True)
    )
    print(f"{'':32}{'5 calls':>12}{'50 calls':>12}{'ratio':>8}")
    for name in few:
        print(f"{name:32}{few[name]:12,.1f}{many[name]:12,.1f}{many[name] / few[name]:8.1f}")
    for name, milliseconds in long_reply(model, renderer).items():
        print(f"A reply of 8k tokens to a prompt of 8k, {name}: {milliseconds:.1f} ms")


if __name__ == "__main__":
    main()
