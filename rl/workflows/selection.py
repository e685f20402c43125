"""`rl select`: picking one of a run's steps by its held-out scores, and exporting it."""

import json
from pathlib import Path

from rl.core.errors import UserError
from rl.methods.common.choosing import candidates_of, decide, goal_of
from rl.runs.analysis.choice import Candidate, Choice, Goal
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.report.model_card import model_card
from rl.runs.storage.files import remove_folder, replace_folder
from rl.trainer.extraction import extract, is_adapter

_RECORD = "selection.json"


def select(
    run: RunFolder,
    objective: list[str],
    regressions: list[str],
    max_tokens: float | None,
    folder: Path | None,
    display: Display,
) -> None:
    """Without a folder, it only shows the choice."""
    if folder and (foreign := _foreign(folder)):
        raise UserError(
            f"{foreign} is not from an earlier selection, and would be lost.\nChoose another folder with --to."
        )
    if run.stages():
        raise UserError(
            f"{run.address()} is a pipeline.\nName one of its stages' folders, or add a stage with `use: select`."
        )
    candidates = candidates_of(run)
    goal = goal_of(candidates, objective, regressions, max_tokens)
    choice = decide(candidates, goal, display)
    if folder and choice.leader:
        _export(run, candidates, goal, choice, folder)
        display.say(f"Step {choice.leader.step} and its model card are in {folder}", "green")


def _foreign(folder: Path) -> Path | None:
    if not folder.is_dir():
        return folder if folder.exists() else None
    ours = (
        {_RECORD, *json.loads((folder / _RECORD).read_text()).get("files", ())} if (folder / _RECORD).is_file() else ()
    )
    return next((path for path in sorted(folder.iterdir()) if path.name not in ours), None)


def _export(run: RunFolder, candidates: list[Candidate], goal: Goal, choice: Choice, folder: Path) -> None:
    assert choice.leader
    partial = folder.with_name(f".{folder.name}.partial")
    record = {
        "step": choice.leader.step,
        "level_with": choice.level_with,
        "objective": goal.weights,
        "max_regression": goal.max_regression,
        "max_tokens": goal.max_tokens,
        "excluded": choice.excluded,
        "evals": list(choice.leader.rows.values()),
    }
    try:
        remove_folder(partial)
        partial.mkdir(parents=True)
        extract(run, choice.leader.step, partial)
        (partial / "README.md").write_text(model_card(run, candidates, goal, choice, is_adapter(partial)))
        record["files"] = sorted(path.name for path in partial.iterdir())
        (partial / _RECORD).write_text(json.dumps(record, indent=2) + "\n")
        replace_folder(partial, folder)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error}.\nChoose another folder with --to.") from error
    finally:
        remove_folder(partial)
