"""The episodes of a group that was graded but not yet trained, as a checkpoint holds them.

Each group is a safetensors document. Its calls are compact, with their arrays as tensors and the rest as JSON.
"""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from rl.core.types import Episode, Rollout, Task
from rl.runs.storage.calls import calls_from_compact, compact_calls
from rl.runs.storage.files import to_json

_ARRAYS = ("new_context_ids", "sampled_ids", "logprobs", "versions", "new_routes", "kept_sizes", "kept_ids")


def encode_group(rollouts: list[Rollout]) -> bytes:
    tensors: dict[str, np.ndarray] = {}
    rows = []
    for index, rollout in enumerate(rollouts):
        episode = rollout.episode
        calls = compact_calls(episode.calls, for_learner=True)
        for position, call in enumerate(calls):
            call["versions"] = np.array(call["versions"], np.int32)
            for name in call.keys() & _ARRAYS:
                tensors[f"{index}/{position}/{name}"] = np.ascontiguousarray(call.pop(name))
        rows.append(
            {
                "calls": calls,
                "info": episode.info,
                "out_of_context": episode.out_of_context,
                "error": rollout.error,
                "infrastructure_failed": rollout.infrastructure_failed,
            }
        )
    return safetensors.numpy.save(tensors | {"json": np.frombuffer(to_json(rows).encode(), np.uint8)})


def decode_group(encoded: bytes) -> list[Rollout]:
    tensors = safetensors.numpy.load(encoded)
    rows: list[dict[str, Any]] = json.loads(tensors.pop("json").tobytes())
    for key, values in tensors.items():
        index, position, name = key.split("/")
        rows[int(index)]["calls"][int(position)][name] = values if name == "new_routes" else values.tolist()
    return [
        Rollout(
            Episode(Task("", []), calls_from_compact(row["calls"]), row["info"], row["out_of_context"]),
            row["error"],
            row["infrastructure_failed"],
        )
        for row in rows
    ]
