"""The method `rejection_sampling`: plays tasks without training, and writes the best episodes as data."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from pydantic import PositiveInt

from rl.config.recipe import CheckpointConfig, Recipe
from rl.config.resilience import GuardConfig
from rl.config.section import Schedule
from rl.config.stage import StageConfig
from rl.core.disk import sync
from rl.core.types import Message
from rl.methods.base import DATA_FILES, Artifact, Method, Substage, is_recipe_key
from rl.methods.common.preflight import preflight, require_training_tasks
from rl.methods.common.rollout_source import RolloutSource, new_dispatcher
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.episodes import read_episodes
from rl.runs.storage.files import remove_folder, replace_folder, to_lines
from rl.runs.storage.records import reply_of
from rl.trainer.actors import RunActors
from rl.trainer.batches import BatchSource
from rl.trainer.prepared import Prepared

Row = dict[str, Any]
_CARD = """# Data from the stage {name}

**Model-labelled.** A model wrote these replies, and graders or a model chose among them. No person has checked them.

- `sft.jsonl`: {sft:,} rows of `prompt` and `completion`
- `pairs.jsonl`: {pairs:,} rows of `prompt`, `chosen` and `rejected`
"""


class SamplingConfig(StageConfig):
    """The options of `rejection_sampling`, and of other stages that sample their data."""

    tasks: PositiveInt | None = None
    """How many training tasks are played, rounded up to whole steps. By default, all. With a number, environments share
    it by `weight`.
    """
    samples: PositiveInt = 8
    """Episodes of each task."""
    keep: PositiveInt = 1
    """How many of each task's best distinct episodes are kept. A truncated episode never is."""
    min_reward: float | None = None
    """The lowest reward that is kept. By default, `eval.pass_score`. Without graders, every episode passes."""
    tasks_per_step: PositiveInt = 64
    """Tasks in a step. Progress is saved after each step."""


C = TypeVar("C", bound=SamplingConfig)


def sample_first(name: str, keys: dict[str, Any], source: str) -> list[Substage]:
    """Divides a stage's keys between a sampling stage named `source`, and the stage, which then trains on that."""
    for_sampling = SamplingConfig.model_fields.keys() - StageConfig.model_fields.keys()
    sampling = {key: value for key, value in keys.items() if key in for_sampling or is_recipe_key(key, value)}
    training = {key: value for key, value in keys.items() if key not in for_sampling}
    return [Substage(source, {"use": "rejection_sampling", **sampling}), Substage(name, training | {"train": source})]


class RejectionSampling(Method[C]):
    """Samples several episodes of each task, and keeps the best as rows for SFT, and best against worst as pairs."""

    Config: ClassVar[type[StageConfig]] = SamplingConfig
    needs_graders = False

    @property
    def gives(self) -> tuple[Artifact, ...]:
        return ("sft", "pairs") if self.config.samples > 1 else ("sft",)

    def adjust(self, recipe: Recipe) -> Recipe:
        """It is the one loop without a learner, so it resumes and fails over as RL does."""
        return recipe.replace(
            algorithm=recipe.algorithm.replace(group_size=self.config.samples, refill=None, overlong=None),
            learner=recipe.learner.replace(lora=None, sequence_parallel=1, expert_parallel=1, replay_routing=False),
            eval=recipe.eval.replace(tasks=0),
            episodes=recipe.episodes.replace(keep="all", max_groups=None),  # Its data is made from those files.
            checkpoint=CheckpointConfig(every=1),
            guard=GuardConfig(spike="off", collapse="off", weights="off", monitors="off"),
            envs={name: env.replace(curriculum=None) for name, env in recipe.envs.items()},
        )

    def prepare(self, recipe: Recipe) -> Prepared:
        prepared = preflight(recipe).prepared
        prepared.has_learner = False
        if not self.config.tasks and len(prepared.train) > 1:  # So that each task is drawn once.
            for name, own in prepared.train.items():
                recipe = recipe.with_value(("envs", name, "weight"), Schedule(value=len(own)))
        tasks = self.config.tasks or max(1, sum(map(len, prepared.train.values())))
        steps = math.ceil(tasks / self.config.tasks_per_step)
        algorithm = recipe.algorithm.replace(groups_per_step=math.ceil(tasks / steps))
        prepared.recipe = recipe.replace(steps=steps, algorithm=algorithm)
        require_training_tasks(prepared)
        return prepared

    def batch_source(self, prepared: Prepared, actors: RunActors) -> BatchSource:
        return RolloutSource(prepared, new_dispatcher(prepared, actors), actors.learner)

    def finish(self, prepared: Prepared, run: RunFolder, display: Display) -> dict[str, Any]:
        return {"rows": self.write_data(run, prepared.recipe.eval.pass_score)}

    def write_data(self, run: RunFolder, pass_score: float) -> dict[str, int]:
        """Returns the counts of tasks, and of rows of each kind. It needs only `episodes/`, so it can be repeated."""
        partial, counts = run.path / ".data.partial", Counter(dict.fromkeys(("tasks", *DATA_FILES), 0))
        remove_folder(partial)
        partial.mkdir()
        with (partial / DATA_FILES["sft"]).open("w") as sft, (partial / DATA_FILES["pairs"]).open("w") as pairs:
            for group in _groups(run):
                ranked = sorted(group, key=lambda e: (-e["reward"], e["truncated"], bool(e["error"])))
                best = list(self._best(ranked, pass_score)) if "sft" in self.gives else []
                pair = _pair(ranked) if "pairs" in self.gives else []
                about = {"env": group[0]["env"], "task": group[0]["task"], "labelled_by": "model"}
                sft.write(to_lines(row | about for row in best))
                pairs.write(to_lines(row | about for row in pair))
                counts.update(tasks=1, sft=len(best), pairs=len(pair))
        (partial / "README.md").write_text(_CARD.format(name=self.name, **counts))
        for path in partial.iterdir():
            sync(path)
        replace_folder(partial, run.data)
        return dict(counts)

    def is_graded(self, episode: Row) -> bool:
        """Whether its reward says if the task was solved."""
        return bool(episode["scores"])

    def demonstrations(self, episode: Row) -> list[Row]:
        """The rows that an episode with a good enough reward teaches."""
        return _conversations(episode) if _is_whole(episode) else []

    def _best(self, ranked: list[Row], pass_score: float) -> Iterator[Row]:
        """The rows of the `keep` best episodes that differ in more than case and spacing."""
        kept = set[str]()
        for episode in ranked:
            least = self.config.min_reward
            if least is None:
                least = pass_score if self.is_graded(episode) else 0.0
            if episode["reward"] < least - 1e-9:
                return
            rows = self.demonstrations(episode)
            said = " ".join(json.dumps([row["completion"] for row in rows]).replace("\\n", " ").casefold().split())
            if rows and said not in kept and len(kept) < self.config.keep:
                kept.add(said)
                yield from (row | {"reward": episode["reward"]} for row in rows)


def _groups(run: RunFolder) -> Iterator[list[Row]]:
    """The first graded group of each task."""
    seen = set()
    for _, path in sorted(run.episode_steps("episodes").items()):
        episodes = read_episodes(path, with_context_ids=False)
        graded = (episode for episode in episodes if not episode["dropped"] and episode["calls"])
        for (env, task, _), group in itertools.groupby(graded, lambda e: (e["env"], e["task"], e["epoch"])):
            if (env, task) not in seen:
                seen.add((env, task))
                yield list(group)


def _is_whole(episode: Row) -> bool:
    """SFT would teach a reply that was cut off to stop there."""
    is_cut = episode["out_of_context"] or any(
        call["finish_reason"] == "length" for call in episode["calls"] if call["train"]
    )
    return not (is_cut or episode["error"])


def _pair(ranked: list[Row]) -> list[Row]:
    """The best whole episode against the worst. Each must be one conversation, from the same prompt."""
    single = [(episode, rows[0]) for episode in ranked if len(rows := _conversations(episode)) == 1]
    best = next((pair for pair in single if _is_whole(pair[0])), None)
    if not best or best[0]["reward"] <= (worst := single[-1])[0]["reward"] or best[1]["prompt"] != worst[1]["prompt"]:
        return []
    sides = {"chosen": best[1].pop("completion"), "rejected": worst[1]["completion"]}
    return [best[1] | sides | {"chosen_reward": best[0]["reward"], "rejected_reward": worst[0]["reward"]}]


def _conversations(episode: Row) -> list[Row]:
    """A row for each stretch in which history was only appended."""
    rows: list[Row] = []
    earlier: list[Message] = []
    for call in (call for call in episode["calls"] if call["train"]):
        messages, reply = call["messages"], reply_of(call).message
        added = [message["role"] for message in messages[len(earlier) :]]
        if (
            rows
            and messages[: len(earlier)] == earlier
            and added[:1] == ["assistant"]
            and added.count("assistant") == 1
        ):
            rows[-1]["completion"] += [*messages[len(earlier) + 1 :], reply]
        else:
            rows.append(
                {"prompt": messages, "completion": [reply]} | ({"tools": call["tools"]} if call["tools"] else {})
            )
        earlier = messages
    return rows
