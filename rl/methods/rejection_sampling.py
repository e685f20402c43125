"""Turning a sampling stage's recorded episodes into data for `sft`, `dpo` and `reward_model`."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rl.config.implied import JUDGE
from rl.config.recipe import Recipe
from rl.config.stage import ConstitutionConfig, SamplingStage
from rl.core.disk import sync
from rl.core.types import THINK, Message, Reply
from rl.runs.folder import RunFolder
from rl.runs.storage.files import read_lines, remove_folder, replace_folder, to_lines
from rl.workflows.pipeline.linking import DATA_FILES

Row = dict[str, Any]
_CARD = """# Data from the stage {name}

**Model-labelled.** A model wrote these replies, and graders or a model chose among them. No person has checked them.

- `sft.jsonl`: {sft:,} rows of `prompt` and `completion`
- `pairs.jsonl`: {pairs:,} rows of `prompt`, `chosen` and `rejected`
"""


def write_data(run: RunFolder, recipe: Recipe) -> dict[str, int]:
    """Returns how many tasks there were, and rows of each kind. It needs only `episodes/`, so it can be repeated."""
    stage = recipe.stage
    assert isinstance(stage, SamplingStage)
    partial, counts = run.path / ".data.partial", Counter(dict.fromkeys(("tasks", *DATA_FILES), 0))
    remove_folder(partial)
    partial.mkdir()
    mode = stage.mode if isinstance(stage, ConstitutionConfig) else None
    with (partial / DATA_FILES["sft"]).open("w") as sft, (partial / DATA_FILES["pairs"]).open("w") as pairs:
        for group in _groups(run):
            counts["tasks"] += 1
            ranked = sorted(group, key=lambda e: (-e["reward"], e["truncated"], bool(e["error"])))
            about = {"env": group[0]["env"], "task": group[0]["task"], "labelled_by": "model"}
            for kind, file, rows in (
                ("sft", sft, [] if mode == "rank" else list(_best(ranked, recipe, stage))),
                ("pairs", pairs, _pair(ranked) if mode in (None, "rank") else []),
            ):
                file.write(to_lines(row | about for row in rows))
                counts[kind] += len(rows)
    (partial / "README.md").write_text(_CARD.format(name=recipe.stage_name, **counts))
    for path in partial.iterdir():
        sync(path)
    replace_folder(partial, run.data)
    return dict(counts)


def _groups(run: RunFolder) -> Iterator[list[Row]]:
    """The first graded group of each task."""
    seen = set()
    for _, path in sorted(run.episode_steps("episodes").items()):
        graded = (episode for episode in read_lines(path) if not episode["dropped"] and episode["calls"])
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


def _best(ranked: list[Row], recipe: Recipe, stage: SamplingStage) -> Iterator[Row]:
    kept = set[str]()
    for episode in ranked:
        scores, own = episode["scores"], episode["info"]
        least = (
            stage.min_reward if stage.min_reward is not None else recipe.eval.pass_score * bool(scores.keys() - {JUDGE})
        )
        if episode["reward"] < least - 1e-9:
            return
        if isinstance(stage, ConstitutionConfig):
            passes = JUDGE not in scores or scores[JUDGE]["value"] >= stage.min_judge_score
            rows = [own["demonstration"]] if passes and own.get("demonstration") else []
        else:
            rows = _conversations(episode) if _is_whole(episode) else []
        said = " ".join(json.dumps([row["completion"] for row in rows]).replace("\\n", " ").casefold().split())
        if rows and said not in kept and len(kept) < stage.keep:
            kept.add(said)
            yield from (row | {"reward": episode["reward"]} for row in rows)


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
        messages, text = call["messages"], THINK * call["opened_reasoning"] + call["text"]
        reply = Reply(text, tools=call["tools"]).message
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
