"""Saving and restoring a rank's shard of the weights and the optimizer's state. No rank gathers a tensor for it."""

from collections.abc import Iterator

from rl.learner.checkpoint_files import CheckpointReader, Piece
from rl.learner.zero import MOMENTS, Sharded
from rl.weights.naming import full_shape


def pieces_to_save(sharded: Sharded, with_moments: bool) -> dict[str, Iterator[Piece]]:
    """This rank's pieces of each kind of tensor. Over all ranks they hold every element once."""
    return {kind: _pieces(sharded, kind) for kind in _kinds(with_moments)}


def restore(sharded: Sharded, saved: CheckpointReader) -> None:
    """Every rank must call this. If the checkpoint has the optimizer's state, the optimizer must have made its own."""
    for kind in _kinds(saved.updates > 0):
        for name, parameter in sharded.parameters.items():
            if span := sharded.span(parameter):
                sharded.write(parameter, kind, saved.read(kind, name, full_shape(parameter), span))
    sharded.spread_weights()
    if saved.updates:
        sharded.set_update_count(saved.updates)
    else:
        sharded.forget_updates()


def _kinds(with_moments: bool) -> tuple[str, ...]:
    return ("weights", *MOMENTS) if with_moments else ("weights",)


def _pieces(sharded: Sharded, kind: str) -> Iterator[Piece]:
    for name, parameter in sharded.parameters.items():
        held, own = sharded.span(parameter), sharded.own_span(parameter)
        if own:
            values = sharded.read(parameter, kind)[own.start - held.start : own.stop - held.start]
            yield Piece(name, full_shape(parameter), own.start, values)
