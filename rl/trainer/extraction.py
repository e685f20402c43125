"""Turning any step that a run has kept into a model folder."""

import shutil
from pathlib import Path

from rl.config.learner import LoraConfig
from rl.core.errors import UserError
from rl.runs.folder import RunFolder
from rl.runs.storage.checkpoints import Checkpoint


def kept_steps(run: RunFolder) -> dict[int, Path | Checkpoint]:
    kept: dict[int, Path | Checkpoint] = {}
    if run.holds_policy():
        kept |= {checkpoint.step: checkpoint for checkpoint in (*run.checkpoints.all(), *run.promoted.all())}
    kept |= run.evaluated_steps()
    if run.info().get("status") == "finished" and run.model.is_dir():
        kept[run.last_step()] = run.model
    return dict(sorted(kept.items()))


def is_adapter(folder: Path) -> bool:
    return not (folder / "config.json").is_file()


def extract(run: RunFolder, step: int, folder: Path, merged: bool = False) -> None:
    """Under LoRA it writes what `learner.lora.export` says, unless `merged`."""
    source = kept_steps(run)[step]
    if isinstance(source, Path):
        run.fetch(source)
    if isinstance(source, Path) and not (merged and is_adapter(source)):
        shutil.copytree(source, folder, dirs_exist_ok=True)
        return
    if isinstance(source, Checkpoint) and (fault := source.damage()):
        raise UserError(f"{source.path} is damaged, or was pruned meanwhile: {fault}.\nUse another step.")
    _rebuild(run, source, folder, merged)


def _rebuild(run: RunFolder, source: Path | Checkpoint, folder: Path, merged: bool) -> None:
    """From the untrained model and an adapter or checkpoint, into the files that the learner would export."""
    from rl.learner import export
    from rl.learner.storage import saved_policy
    from rl.models.loading import DecoderLoader
    from rl.weights.adapters import add_adapter, peft_config
    from rl.weights.naming import trained_parameters

    base, settings = run.base_model(), run.recipe()["learner"]["lora"]
    model = DecoderLoader(base).load(run.info()["dtype"])
    adapter = peft_config(model, LoraConfig(**settings), base.name) if settings else None
    if adapter:
        add_adapter(model, adapter)
    parameters = trained_parameters(model)
    if isinstance(source, Path):
        trained = export.read_adapter(source, base, parameters)
    else:
        trained = saved_policy(source.learner, parameters)
    for name, tensor in trained:
        parameters[name].data.copy_(tensor)
    if adapter and not merged and settings["export"] == "adapter":
        export.write_adapter(folder, adapter, base, [(name, p.data) for name, p in parameters.items()])
    else:
        export.write_model(folder, model, base, export.merged_tensors(model))
