"""What a stage asks of the hardware, found without its data, its tokenizer or its weights."""

from pathlib import Path

from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.methods.common.model_checks import (
    max_seq_len_of,
    require_lora,
    require_replayable,
    require_room_for_prompt,
    require_trainable,
)
from rl.methods.common.row_method import RowMethod
from rl.methods.recipes import method_of
from rl.models.files import ModelFiles
from rl.trainer.prepared import Prepared


def outline(recipe: Recipe) -> Prepared:
    """The fields of `Method.prepare`'s result that decide sizes, from what the method declares."""
    model = _configured("model", recipe.model)
    for name, frozen in recipe.local_models.items():
        _configured(f"frozen.{name}.model", frozen.model)
    require_trainable(model)
    require_replayable(model, recipe)
    require_lora(model, recipe)
    reply = max(recipe.rollout.max_new_tokens, recipe.eval.max_new_tokens or 0)
    prepared = Prepared(recipe, model, max_seq_len_of(model, recipe.rollout.max_seq_len, reply))
    if recipe.envs:
        require_room_for_prompt(reply, prepared.max_seq_len)

    method, critic = method_of(recipe), recipe.algorithm.critic
    prepared.has_learner = not {"policy", "reward_model"}.isdisjoint(method.gives)
    if isinstance(method, RowMethod):
        prepared.needs_reference = method.needs_reference
    elif prepared.has_learner:
        prepared.needs_reference = not recipe.algorithm.kl.is_zero
        if critic and critic.model:
            prepared.critic_model = _configured("algorithm.critic.model", critic.model)
    for key in method.options_taking("policy"):
        prepared.teacher = _configured(f"stages.{recipe.stage_name}.{key}", getattr(recipe.stage, key))
    return prepared


def _configured(key: str, name: str) -> ModelFiles:
    """A model of which only `config.json` will be read."""
    if Path(name).name == "config.json" and Path(name).expanduser().is_file():
        name = str(Path(name).expanduser().parent)
    remedy = f"A plan needs only the model's config.json: copy that into a folder, and add {key}=FOLDER."
    try:
        folder = ModelFiles(name).folder(weights=False)
    except UserError as error:
        cause = str(error).removeprefix("model: ")
        raise UserError(f"{key}: {cause}\n{remedy}") from error
    if not (folder / "config.json").is_file():
        raise UserError(f"{key}: {name} has no config.json.\n{remedy}")
    files = ModelFiles(name, None if Path(name).is_dir() else folder.name)
    try:
        files.config()
    except UserError:
        raise
    except Exception as error:  # A file that was copied or written by hand can be wrong in any way.
        cause = " ".join(str(error).split())
        raise UserError(f"{key}: the config.json of {name} is not valid: {cause}\nCopy it again.") from error
    return files
