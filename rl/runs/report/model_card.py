"""A selection in words: its table and verdict, and the model card that holds them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from rl.runs.analysis.choice import Candidate, Choice, Goal
from rl.runs.analysis.monitors import KINDS
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import difference_text, score_text
from rl.runs.report.lineage import lineage

Table = list[list[str]]

_WARNINGS = 20


def selection_table(candidates: list[Candidate], goal: Goal, choice: Choice) -> Table:
    envs = list(candidates[-1].rows)
    table = [["step", "objective", *envs, "tokens", "against the chosen step"]]
    for candidate in candidates:
        scores = [f"{candidate.rows[env]['score']:.3f}" if env in candidate.rows else "" for env in envs]
        if lead := choice.leads.get(candidate.step):
            remark = difference_text(lead._replace(mean=0 - lead.mean).to_json(choice.comparisons))
        elif why := choice.excluded.get(candidate.step):
            remark = f"left out: {why}"
        else:
            remark = "chosen" if candidate is choice.leader else ""
        table.append([str(candidate.step), f"{goal.value(candidate):.3f}", *scores, f"{candidate.tokens:.1f}", remark])
    return table


def verdict(choice: Choice) -> str:
    assert choice.leader
    step, others = choice.leader.step, [str(step) for step in choice.level_with if step]
    if others:
        text = (
            f"No step scores higher than step {step}, but it cannot be told apart from step{'s' * (len(others) > 1)} "
        )
        text += f"{', '.join(others)}. More held-out tasks might separate them."
    elif choice.leads.keys() - {0}:
        text = f"Step {step} is the winner: it clearly beats every other step within the limits."
    else:
        text = f"Step {step} is the only one to choose from."
    if 0 in choice.level_with:
        start = choice.leads[0]
        worse = start.mean < 0 and start.is_clear(choice.comparisons)
        text += f" It is {'clearly worse' if worse else 'not clearly better'} than the untrained model."
    return text


def model_card(run: RunFolder, candidates: list[Candidate], goal: Goal, choice: Choice, is_adapter: bool) -> str:
    """In the hub's format. It names files without their folders, since a card is for publishing."""
    assert choice.leader
    recipe, info, leader = run.recipe(), run.info(), choice.leader
    base, start = _bare(recipe["model"]), candidates[0].rows if candidates[0].step == 0 else {}
    head = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    head |= {"base_model": base} if info.get("model_revision") else {}
    sft = next((stage for stage in recipe["stages"].values() if "train" in stage), None)
    method = _bare(recipe["algorithm"]["use"]) if run.stage_use() == "rl" else run.stage_use()
    scores = [
        [env, score_text(start[env]) if env in start else "", score_text(row), _cut_off(row)]
        for env, row in leader.rows.items()
    ]
    limits = [f"{env} may fall by {limit:g}" for env, limit in goal.max_regression.items()]
    limits += [f"an episode may take {goal.max_tokens:g} tokens"] if goal.max_tokens is not None else []
    objective = " and ".join(f"{env} ({weight:.0%})" for env, weight in goal.weights.items())
    sections = [
        f"---\n{yaml.safe_dump({**head, 'tags': ['inflight']})}---",
        f"# {run.path.name}, step {leader.step}",
        f"{'A LoRA adapter for ' * is_adapter}{base}, trained with Inflight for {leader.step} steps of {method}.",
        "## Held-out scores",
        _markdown([["Environment", "Before", "This model", "Replies cut off"], *scores]),
        "The same tasks chose this step, so these scores are somewhat optimistic.",
        "## Selection",
        f"The objective was the score of {objective}. Limits: {'; '.join(limits) or 'none'}. {verdict(choice)}",
        _markdown(selection_table(candidates, goal, choice)),
        "## Training",
        _markdown([["Setting", "Value"], *_settings(recipe, info, sft)]),
        "## Warnings during training",
        _warnings(run.rows("events")),
    ]
    return "\n\n".join(sections) + "\n"


def pipeline_card(run: RunFolder, is_policy: bool) -> str:
    stages = run.stages()
    first, start, end = next(iter(stages.values())), dict[str, str](), dict[str, str]()
    for row in run.rows("evals"):
        end[row["env"]] = score_text(row)
        start.setdefault(row["env"], end[row["env"]])
    head = {"library_name": "transformers", "pipeline_tag": "text-generation" if is_policy else "text-classification"}
    base = _bare(run.recipe()["model"])
    head |= {"base_model": base} if "/" in base else {}
    sections = [
        f"---\n{yaml.safe_dump({**head, 'tags': ['inflight']})}---",
        f"# {run.path.name}",
        f"{base}, trained with Inflight in {len(stages)} stages. Data that a stage wrote is model-labelled.",
        "## Held-out scores",
        _markdown([["Environment", "Before", "After"], *([env, start[env], end[env]] for env in end)]),
        "Where a gate or a selection used the same tasks, these scores are somewhat optimistic.",
        "## Stages",
        _markdown(lineage(run)),
        "## Packages",
        ", ".join(f"{name} {version}" for name, version in first.info().get("packages", {}).items()),
        "## Warnings during training",
        _warnings(
            [event | {"step": f"{event['step']} of {name}"} for name, s in stages.items() for event in s.rows("events")]
        ),
    ]
    return "\n\n".join(sections) + "\n"


def _settings(recipe: dict[str, Any], info: dict[str, Any], sft: dict[str, Any] | None) -> Table:
    algorithm, branch, rows = recipe["algorithm"], info.get("branch"), []
    for name, env in recipe["envs"].items():
        data = f" on {_bare(env['train'])}" if env.get("train") else ""
        graders = ", ".join(_bare(grader["use"]) for grader in env["graders"].values())
        rows.append([f"Environment {name}", f"{_bare(env['use'])}{data}, graded by {graders}"])
    batch = f"{algorithm['groups_per_step']} groups of {algorithm['group_size']}"
    return [
        *rows,
        *([["Branched from", _bare(f"{branch['run']}@{branch['step']}")]] if branch else []),
        ["Batch", f"{sft['batch_size']} rows of {', '.join(map(_bare, sft['train']))}" if sft else batch],
        ["Learning rate", str(recipe["learner"]["lr"])],
        ["Seed and precision", f"{recipe['seed']}, {info.get('dtype')}"],
        ["Base revision", info.get("model_revision") or "a local folder"],
        ["Packages", ", ".join(f"{name} {version}" for name, version in info.get("packages", {}).items())],
    ]


def _warnings(events: list[dict[str, Any]]) -> str:
    """All of the run's, since steps are trained again after a rollback."""
    raised = [
        event for event in events if event["kind"] in (*KINDS, "rollback", "collapse", "spike", "weight_mismatch")
    ]
    lines = [f"- Step {event['step']}: {event['text'].partition(' For example: ')[0]}" for event in raised]
    return (
        "\n".join(lines[:_WARNINGS] + [f"- And {len(lines) - _WARNINGS} more."] * (len(lines) > _WARNINGS)) or "None."
    )


def _cut_off(row: dict[str, Any]) -> str:
    return f"{row['truncated']:.0%}" if "truncated" in row else ""


def _bare(name: str) -> str:
    return Path(name).name if name.startswith("/") else name


def _markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(table[0]), line("---" for _ in table[0]), *map(line, table[1:])])
