"""Saving and restoring a rank's shard of the weights and the optimizer's state. No rank gathers a tensor for it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from rl.core.errors import RunError
from rl.learner import optimizer_state
from rl.learner.checkpoint_files import CheckpointReader, Piece
from rl.learner.optimizer_state import Record, adamw_record
from rl.learner.optimizer_trial import ADAMW
from rl.learner.zero import Sharded
from rl.weights.naming import full_shape


def contents(sharded: Sharded, updates: int) -> tuple[dict[str, Iterable[Piece]], dict[str, Any] | None]:
    """This rank's pieces of each kind of tensor, and its index's entry for the optimizer.

    Over all ranks the pieces hold every element once. With 0 `updates` there are only the weights.
    """
    weights: dict[str, Iterable[Piece]] = {"weights": _weights(sharded)}
    if not updates:
        return weights, None
    state: dict[str, list[Piece]] = {}
    records: dict[str, Record] = {}
    for holding in sharded.optimizer.holdings():
        if holding.span is not None and not holding.own:
            continue
        record, pieces = optimizer_state.encode(holding)
        if record:
            records[holding.name] = record
        for kind, piece in pieces.items():
            state.setdefault(kind, []).append(piece)
    name = sharded.optimizer.profile.name
    # An index without the entry means just this, as it always has.
    is_plain_adamw = name == ADAMW.name and all(record == adamw_record(updates) for record in records.values())
    return {**weights, **state}, None if is_plain_adamw else {"name": name, "tensors": records}


def restore(sharded: Sharded, saved: CheckpointReader) -> list[str]:
    """Every rank must call this. Returns warnings."""
    _require_a_place_for_the_policy(sharded, saved)
    for name, parameter in sharded.parameters.items():
        if span := sharded.span(parameter):
            sharded.write(parameter, "weights", saved.read("weights", name, full_shape(parameter), span))
    # One rank may read for much longer than another. Only this group waits as long as `learner.timeout_s`.
    torch.distributed.barrier()
    sharded.spread_weights()
    sharded.optimizer.reset()
    warnings = _restore_optimizer(sharded, saved) if saved.updates else []
    torch.distributed.barrier()
    return warnings


def _restore_optimizer(sharded: Sharded, saved: CheckpointReader) -> list[str]:
    before, now = saved.optimizer or ADAMW.name, sharded.optimizer.profile.name
    if before != now:
        return [
            f"The checkpoint's optimizer was {before}, and learner.optimizer is {now}. "
            "The weights are kept, and the optimizer's state starts afresh."
        ]
    with_moments = saved.names("exp_avg") if before == ADAMW.name else []
    records = dict.fromkeys(with_moments, adamw_record(saved.updates)) | saved.optimizer_records
    for holding in sharded.optimizer.holdings():
        if holding.name in records:  # The policy has no state while the critic warms up.
            optimizer_state.restore(holding, records[holding.name], saved.read)
    return []


def _require_a_place_for_the_policy(sharded: Sharded, saved: CheckpointReader) -> None:
    """A critic may be left behind, when a run goes on with another algorithm. That does not change the policy."""
    for name in saved.names("weights"):
        if name.startswith("policy.") and name not in sharded.parameters:
            raise RunError(
                f"The checkpoint holds the trained tensor {name}, which this model lacks, so its training would be "
                "lost.\nUse the model and the learner.lora settings that the run began with."
            )


def _weights(sharded: Sharded) -> Iterator[Piece]:
    for name, parameter in sharded.parameters.items():
        held, own = sharded.span(parameter), sharded.own_span(parameter)
        if own:
            values = sharded.read(parameter, "weights")[own.start - held.start : own.stop - held.start]
            yield Piece(name, full_shape(parameter), own.start, values)
