"""Batches from the real source of rollouts, with their sequences loaded as a learner rank would load them."""

import asyncio
from types import SimpleNamespace

from rl.core.groups import Reference, RolloutGroup
from rl.core.stored_sequences import attach_fields, handles_of
from rl.core.types import Draw
from rl.learner.share import derive_fields, load_share
from rl.methods.common.rollout_source import RolloutSource
from rl.models.files import ModelFiles
from rl.orchestrator.dispatcher import RolloutBatch
from rl.rollout.spans import SpanLocator
from rl.trainer.prepared import Prepared
from rl.workflows.loading import load_recipe


def stored_group(name, rollouts, model=None):
    """With a model, the spans of its scores are located."""
    group = RolloutGroup.of(Draw("toy", name, 0), rollouts[0].episode.task, rollouts)
    if model:
        for summary, spans in zip(group.rollouts, SpanLocator(ModelFiles(model)).locate(rollouts), strict=True):
            summary.spans = spans
    return group


def loaded(sequences):
    return load_share(sequences, handles_of(sequences))


def batch_of(groups, *overrides, step=0, score=None):
    """`score` stands for the model: it takes sequences, and whether the reference is meant."""

    async def derive(sequences, derives, temperature, reference=False):
        share = loaded(sequences)
        columns, figures = derive_fields(share, score(share, reference), derives)
        attach_fields(sequences, Reference(columns), figures)

    dispatcher = SimpleNamespace(
        take_batch=lambda: RolloutBatch(groups, [], []),
        oldest_step=lambda _: 0,
        staleness_of=lambda versions, step: {version: step - version for version in versions},
        scheduler=SimpleNamespace(running=0, ready=0, max_staleness=0),
        steer=None,
        store=None,
        journal=None,
    )
    recipe = load_recipe("recipe.yaml", overrides)
    source = RolloutSource(
        Prepared(recipe, ModelFiles(recipe.model)), dispatcher, SimpleNamespace(derive_fields=derive)
    )
    batch = asyncio.run(source.take(step))
    batch.updates = list(map(loaded, batch.updates))
    return batch


def fields(batch):
    return [{name: values.tolist() for name, values in s.fields.items()} for update in batch.updates for s in update]
