"""`rl.export` and `rl export`: any step that a run has kept, as a model's folder."""

import os
import shutil
from pathlib import Path

from rl.config.paths import output
from rl.core.environment import called_from
from rl.core.errors import UserError
from rl.runs.monitoring.display import Display
from rl.runs.storage.files import remove_folder, replace_folder
from rl.workflows.kept_steps import KeptStep


def export(step: str | os.PathLike[str], folder: str | os.PathLike[str], *, adapter: bool = False) -> Path:
    """Writes a step of a run as a model that transformers and vLLM load, as `rl export` does. Returns the folder.

    `step` is "RUN@STEP", or a run for its last kept step. `folder` must be new or empty. A LoRA adapter is merged into
    its base model, unless `adapter` asks for the adapter alone.
    """
    with called_from("python"):
        display, target = Display(), output(Path(folder).expanduser()).resolve()
        kept = KeptStep.find(os.fspath(step), "The step to export")
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} exists, and what it holds would be lost.\nChoose a new or empty folder.")
        if adapter:
            _require_adapter(kept)
        display.phase(f"Exporting {kept}")
        _write(kept, target, adapter)
        display.say(f"{'Adapter' if adapter else 'Model'}: {target}", "green")
        return target


def _require_adapter(kept: KeptStep) -> None:
    lora = kept.run.recipe().get("learner", {}).get("lora")
    if not lora or lora["export"] != "adapter" or not kept.step or kept.whole_model():
        raise UserError(
            f"--adapter: {kept} is kept as a whole model.\n"
            "Leave the flag out. It is for the trained steps of a run with learner.lora.export=adapter."
        )


def _write(kept: KeptStep, folder: Path, adapter: bool) -> None:
    """The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        remove_folder(partial)
        partial.mkdir(parents=True)
        kept.write(partial, merged=not adapter)
        _unlink_from_run(partial)
        replace_folder(partial, folder)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error}.\nChoose another folder.") from error
    finally:
        remove_folder(partial)


def _unlink_from_run(folder: Path) -> None:
    """The export is the user's to change, and a change through a hard link would also reach the run."""
    for path in list(folder.iterdir()):
        if path.stat().st_nlink > 1:
            Path(shutil.copyfile(path, folder / ".copy")).replace(path)
