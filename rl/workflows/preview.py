"""`rl preview`: a recipe's first rows as the model will see them."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rl.config.load import Override, RecipeSource
from rl.core.api import Env, asks_once
from rl.core.debugging import run_plugins
from rl.core.errors import NotLoaded, UserError, describe
from rl.core.sequences import Path
from rl.core.types import Message, Reply, Task
from rl.methods.recipes import method_of
from rl.models.files import tokenizers_only
from rl.models.rendering import Renderer
from rl.rollout.frozen import declared
from rl.trainer.prepared import Example, Prepared
from rl.workflows.checking import prepare_all
from rl.workflows.loading import load_training

_FIRST_CALL_TIMEOUT_S = 300


class Piece(NamedTuple):
    """Decoded tokens that are all trained, or all not."""

    text: str
    is_trained: bool


Text = list[Piece]


@dataclass
class RowPreview:
    """One row or task."""

    place: str
    texts: list[Text]
    """There are several where the template rewrites earlier turns, so that each reply has a context of its own."""
    rejected: list[Text] | None = None
    reference: dict[str, Any] = field(default_factory=dict)
    """For a task, its `answer`."""

    def to_json(self) -> dict[str, Any]:
        context = "\n".join("".join(piece.text for piece in text) for text in self.texts)
        rejected = {} if self.rejected is None else {"rejected": _trained(self.rejected)}
        return {"context": context, "trained": _trained(self.texts), **rejected, **self.reference}


def _trained(texts: list[Text]) -> str:
    return "".join(piece.text for text in texts for piece in text if piece.is_trained)


def prepare_preview(recipe: RecipeSource, *overrides: Override) -> list[Prepared]:
    """Each stage with its data, read exactly as a run would read it."""
    with tokenizers_only():
        return prepare_all(load_training(recipe, overrides))


def previews(prepared: Prepared, rows: int | None) -> Iterator[RowPreview]:
    """The first `rows` of a stage that trains on rows, or else of each of its environments."""
    renderer = Renderer(prepared.model, prepared.recipe.rollout)
    for place, example in itertools.islice(prepared.examples.items(), rows):
        yield _of_example(place, example, renderer, is_classifier=bool(prepared.reward_kind))
    if not method_of(prepared.recipe).needs_envs:  # Its environments only evaluate.
        return
    with declared(prepared.recipe.frozen, load=False):
        for name, tasks in prepared.train.items():
            env = prepared.recipe.envs[name].plugin.build()
            for task in itertools.islice(tasks, rows):
                yield _of_task(f"{name}: {task.place}", task, env, renderer)


def _of_example(place: str, example: Example, renderer: Renderer, is_classifier: bool) -> RowPreview:
    sequence = example.sequence
    # A classifier's path ends with a token that is never computed, and each target is read at the token before it.
    paths = [Path(path.ids[:-1], path.targets - 1) if is_classifier else path for path in sequence.paths]
    texts = [_pieces(path, renderer) for path in paths]
    if "side" not in sequence.fields:
        return RowPreview(place, texts)
    ends = np.cumsum([len(path.targets) for path in paths])
    chosen = int((sequence.fields["side"][ends - 1] > 0).sum())
    return RowPreview(place, texts[:chosen], texts[chosen:])


def _pieces(path: Path, renderer: Renderer) -> Text:
    """Cut out of the text so far, since some tokenizers drop the space that begins a text."""
    ids, targets = path.ids.tolist(), set(path.targets.tolist())
    pieces, end, shown = [], 0, 0
    for is_trained, positions in itertools.groupby(range(len(ids)), targets.__contains__):
        end += len(list(positions))
        text = renderer.decode(ids[:end])
        pieces.append(Piece(text[shown:], is_trained))
        shown = len(text)
    return pieces


def _of_task(place: str, task: Task, env: Env, renderer: Renderer) -> RowPreview:
    messages, tools = (
        (task.messages, task.tools) if asks_once(env) else run_plugins(_first_call(place, task, env), False)
    )
    context = renderer.decode(renderer.encode(renderer.text(messages, tools)).ids)
    return RowPreview(place, [[Piece(context, False)]], reference={"answer": task.data.get("answer")})


_Asked = tuple[list[Message], list[dict[str, Any]] | None]


class _Listener:
    """A policy that notes what it is asked, and never replies."""

    def __init__(self) -> None:
        self.asked: asyncio.Future[_Asked] = asyncio.get_running_loop().create_future()

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        train: bool = True,
    ) -> Reply:
        if not self.asked.done():
            self.asked.set_result((list(messages), tools))
        return await asyncio.Future()


async def _first_call(place: str, task: Task, env: Env) -> _Asked:
    """Plays the episode until it asks the policy, since only the environment knows its tools and system message."""
    policy = _Listener()

    async def play() -> None:
        try:
            await env.run(task, policy)
        except NotLoaded:
            raise UserError("it first asks a frozen model, and a preview loads no weights") from None

    episode = asyncio.create_task(play())
    awaited: list[asyncio.Future[Any]] = [episode, policy.asked]
    await asyncio.wait(awaited, timeout=_FIRST_CALL_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
    episode.cancel()
    await asyncio.wait([episode], timeout=_FIRST_CALL_TIMEOUT_S)  # It closes its tools and sandboxes.
    error = episode.exception() if episode.done() and not episode.cancelled() else None
    if error or not policy.asked.done():
        cause = describe(error) if error else "it did not call the policy"
        raise UserError(f"{place}: the episode cannot be previewed: {cause}\nPlay it with `rl eval`.") from error
    return policy.asked.result()
