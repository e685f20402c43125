"""From `RUN@STEP`, or a run by itself, to that step's weights as a model."""

import itertools
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from rl.config.learner import LoraConfig
from rl.config.paths import split_step
from rl.core.buckets import Url, is_url
from rl.core.errors import UserError
from rl.core.heap import free_unused
from rl.runs.folder import RunFolder
from rl.runs.storage.checkpoints import Checkpoint
from rl.runs.storage.copying import copy_files
from rl.runs.storage.lineage import Lineage
from rl.runs.storage.opening import is_run, open_run
from rl.trainer.extraction import extract, is_adapter, kept_steps

_MODEL_OF_A_RUN = re.compile(r"/(model|step-\d+|inputs/[^/]+)$")


def names_a_run(name: str) -> bool:
    """Whether a model's name is `RUN@STEP` or `RUN`, and not a model's folder or a name on the hub."""
    if not is_url(name) and Path(name).is_dir():
        return Path(name, "run.json").is_file() and not Path(name, "config.json").is_file()
    folder, step = split_step(name)
    if step is not None:
        return True
    if not is_url(name):
        return "@" in name and Path(name.rpartition("@")[0], "run.json").is_file()  # `open_step` explains the fault.
    if _MODEL_OF_A_RUN.search(Url.parse(folder, "model").path):
        return False
    try:
        return is_run(folder)
    except UserError:  # A model may still have a copy on this machine. If not, fetching it reports the same outage.
        return False


def open_step(name: str, key: str) -> tuple[RunFolder, int | None]:
    """The run, and the step if the name has one. `key` is the place that errors name."""
    folder, step = split_step(name)
    try:
        before = name.rpartition("@")[0]
        if step is None and before and not is_url(name) and not is_run(name) and is_run(before):
            raise UserError(f"after @ comes a step's number.\n`rl select {before}` finds the best.")
        return open_run(folder), step
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


@dataclass(frozen=True)
class KeptStep:
    """A step whose weights a run still has."""

    run: RunFolder
    step: int | None
    """None for the model of a pipeline, whose stages each count their own steps."""
    source: Path | Checkpoint | None
    """A model or an adapter within the run, a checkpoint, or None for the model that the run began with."""

    @classmethod
    def find(cls, name: str, key: str) -> "KeptStep":
        """Without a step, it is the last that is kept, or the one that `rl serve` is serving."""
        run, step = open_step(name, key)
        if stages := run.stages():
            if step is not None or not run.model.is_dir():
                example = run.address(list(stages.values())[-1].path)
                raise UserError(
                    f"{key}: {run.address()} is a pipeline, and has no such model.\n"
                    f"Name one of its stages' folders, as in {example}@STEP."
                )
            return cls(run, None, run.model)
        if step is None and (lineage := Lineage.read(run)).versions:
            step = lineage.step  # A later checkpoint may have failed the gate.
        if step == 0 and run.recipe():
            return cls(run, 0, None)

        kept = _kept(run)
        if not kept or (step is not None and step not in kept):
            steps = f"steps {', '.join(map(str, kept))}" if kept else "no step"
            raise UserError(
                f"{key}: {run.address()} has kept the weights of {steps}.\n"
                "Choose one of those, or 0 for the untrained model. "
                "With checkpoint.evaluated=true, a run keeps every step that it evaluates."
            )
        step = max(kept) if step is None else step
        return cls(run, step, kept[step])

    def __str__(self) -> str:
        return (
            f"the model of {self.run.address()}" if self.step is None else f"step {self.step} of {self.run.address()}"
        )

    @property
    def is_unconverted_classifier(self) -> bool:
        return isinstance(self.source, Checkpoint) and not self.run.holds_policy()

    def whole_model(self) -> str | None:
        """Its folder or URL, if the run keeps it as a model. An adapter or a checkpoint has to be converted."""
        if isinstance(self.source, Path) and not is_adapter(self.run.fetch(self.source, weights=False)):
            return str(self.run.address(self.source))
        return None

    def stand_in(self) -> str:
        """A model with the same tokenizer and shapes, for checks that read no weights."""
        return self.whole_model() or self.run.base_model().name

    def write(self, folder: Path, merged: bool = True) -> None:
        """Into an empty folder. Under LoRA it writes what `learner.lora.export` says, unless `merged`."""
        try:
            self._write(folder, merged)
        except FileNotFoundError as error:
            raise UserError(f"The weights of {self} were pruned while they were read.\nUse another step.") from error
        origin = {"run": str(self.run.address()), "step": self.step}
        (folder / "origin.json").write_text(json.dumps(origin, indent=2) + "\n")
        free_unused()

    def _write(self, folder: Path, merged: bool) -> None:
        if whole := self.whole_model():
            copy_files(whole, folder)
        elif self.source is None:
            # Not linked, since these files are the user's, who may save another model over them.
            for path in filter(Path.is_file, self.run.base_model().folder().iterdir()):
                shutil.copyfile(path, folder / path.name)
        elif self.is_unconverted_classifier:
            assert isinstance(self.source, Checkpoint)
            _write_classifier(self.run, self.source, folder)
        else:
            assert self.step
            extract(self.run, self.step, folder, merged)


def _kept(run: RunFolder) -> dict[int, Path | Checkpoint]:
    kept: dict[int, Path | Checkpoint] = {}
    if run.stage_use() == "reward_model":
        kept |= {checkpoint.step: checkpoint for checkpoint in run.checkpoints.all()}
    return dict(sorted((kept | kept_steps(run)).items()))


def _write_classifier(run: RunFolder, checkpoint: Checkpoint, folder: Path) -> None:
    """A reward model's checkpoint holds a policy and a critic's head, which becomes the classifier's."""
    from rl.learner import export
    from rl.learner.checkpoint_files import CheckpointReader
    from rl.learner.storage import saved_policy
    from rl.models.loading import DecoderLoader
    from rl.weights.adapters import add_adapter, peft_config
    from rl.weights.naming import trained_parameters

    if fault := checkpoint.damage():
        raise UserError(f"{checkpoint.path} is damaged, or was pruned meanwhile: {fault}.\nUse another step.")
    recipe, base = run.recipe(), run.base_model()
    model = DecoderLoader(base).load(run.info()["dtype"])
    if lora := recipe["learner"]["lora"]:
        add_adapter(model, peft_config(model, LoraConfig(**lora), base.name))

    saved = CheckpointReader(checkpoint.learner)
    parameters, trained = trained_parameters(model), set(saved.names("weights"))
    for name, tensor in saved_policy(checkpoint.learner, [n for n in parameters if f"policy.model.{n}" in trained]):
        parameters[name].data.copy_(tensor)
    body = (pair for pair in export.merged_tensors(model) if pair[0].startswith(f"{model.base_model_prefix}."))
    head = saved.whole("weights", "critic.head.weight").to(model.dtype)
    kind = next(iter(recipe["stages"].values()))["kind"]
    export.write_classifier(folder, model, base, itertools.chain(body, [("score.weight", head)]), kind)
