"""Turning any step that a run has kept into a model folder."""

import shutil
from pathlib import Path
from typing import Any

from rl.config.recipe import LoraConfig
from rl.core.errors import UserError
from rl.models.files import ModelFiles
from rl.runs.folder import RunFolder
from rl.runs.storage.checkpoints import Checkpoint


def kept_steps(run: RunFolder) -> dict[int, Path | Checkpoint]:
    kept: dict[int, Path | Checkpoint] = {}
    if run.holds_policy():
        kept |= {checkpoint.step: checkpoint for checkpoint in (*run.checkpoints.all(), *run.promoted.all())}
    kept |= run.evaluated_steps()
    if run.info().get("status") == "finished" and run.model.is_dir():
        kept[run.recipe()["steps"]] = run.model
    return dict(sorted(kept.items()))


def require_kept(run: RunFolder, step: int | None) -> int:
    """No step means the last."""
    kept = kept_steps(run)
    if not kept or (step is not None and step not in kept):
        steps = f"steps {', '.join(map(str, kept))}" if kept else "no step"
        raise UserError(
            f"{run.path} has kept the weights of {steps}.\n"
            "Choose one of those, or 0 for the untrained model. "
            "With checkpoint.evaluated=true, a run keeps every step that it evaluates."
        )
    return max(kept) if step is None else step


def is_adapter(folder: Path) -> bool:
    return not (folder / "config.json").is_file()


def extract(run: RunFolder, step: int, folder: Path, merged: bool = False) -> None:
    """Under LoRA it writes what `learner.lora.export` says, unless `merged`."""
    source = kept_steps(run)[step]
    if isinstance(source, Path) and not (merged and is_adapter(source)):
        shutil.copytree(source, folder, dirs_exist_ok=True)
        return
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    base, lora = run.base_model(), run.recipe()["learner"]["lora"]
    model = AutoModelForCausalLM.from_pretrained(base.folder(), dtype=getattr(torch, run.info()["dtype"]))
    if isinstance(source, Path):
        model = peft.PeftModel.from_pretrained(model, source)
    else:
        model = _with_checkpoint(model, source, lora and LoraConfig(**lora), base)
    if lora and (merged or lora["export"] == "merged"):
        model = model.merge_and_unload()
    model.save_pretrained(folder)
    base.tokenizer().save_pretrained(folder)
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)


def _with_checkpoint(model: Any, checkpoint: Checkpoint, lora: LoraConfig | None, base: ModelFiles) -> Any:
    import peft

    from rl.learner.storage import saved_policy
    from rl.weights.adapters import peft_config
    from rl.weights.naming import trained_parameters

    if fault := checkpoint.damage():
        raise UserError(f"{checkpoint.path} is damaged, or was pruned meanwhile: {fault}.\nUse another step.")
    outer = peft.get_peft_model(model, peft_config(model, lora, base.name)) if lora else model
    parameters = trained_parameters(model)
    for name, tensor in saved_policy(checkpoint.learner, parameters):
        parameters[name].data.copy_(tensor)
    return outer
