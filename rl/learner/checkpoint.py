"""Saving and restoring a rank's shard of the weights and the optimizer's state. No rank gathers a tensor for it."""

from collections.abc import Iterator

import torch

from rl.core.errors import RunError
from rl.learner.checkpoint_files import CheckpointReader, Piece
from rl.learner.zero import MOMENTS, Sharded
from rl.weights.naming import full_shape


def pieces_to_save(sharded: Sharded, with_moments: bool) -> dict[str, Iterator[Piece]]:
    """This rank's pieces of each kind of tensor. Over all ranks they hold every element once."""
    return {kind: _pieces(sharded, kind) for kind in _kinds(with_moments)}


def restore(sharded: Sharded, saved: CheckpointReader) -> None:
    """Every rank must call this. If the checkpoint has the optimizer's state, the optimizer must have made its own."""
    _require_a_place_for_the_policy(sharded, saved)
    for kind in _kinds(saved.updates > 0):
        for name, parameter in sharded.parameters.items():
            if span := sharded.span(parameter):
                sharded.write(parameter, kind, saved.read(kind, name, full_shape(parameter), span))
    # One rank may read for much longer than another. Only this group waits as long as `learner.timeout_s`.
    torch.distributed.barrier()
    sharded.spread_weights()
    if saved.updates:
        sharded.set_update_count(saved.updates)
    else:
        sharded.forget_updates()


def _require_a_place_for_the_policy(sharded: Sharded, saved: CheckpointReader) -> None:
    """A critic may be left behind, when a run goes on with another algorithm. That does not change the policy."""
    for name in saved.names("weights"):
        if name.startswith("policy.") and name not in sharded.parameters:
            raise RunError(
                f"The checkpoint holds the trained tensor {name}, which this model lacks, so its training would be "
                "lost.\nUse the model and the learner.lora settings that the run began with."
            )


def _kinds(with_moments: bool) -> tuple[str, ...]:
    return ("weights", *MOMENTS) if with_moments else ("weights",)


def _pieces(sharded: Sharded, kind: str) -> Iterator[Piece]:
    for name, parameter in sharded.parameters.items():
        held, own = sharded.span(parameter), sharded.own_span(parameter)
        if own:
            values = sharded.read(parameter, kind)[own.start - held.start : own.stop - held.start]
            yield Piece(name, full_shape(parameter), own.start, values)
