"""The method `rl`: policy gradients on graded rollouts. Its settings are the recipe's `algorithm`."""

from rl.config.recipe import Recipe
from rl.config.stage import StageConfig
from rl.core.errors import UserError
from rl.methods.base import Method
from rl.methods.common.hook_checks import try_algorithm
from rl.methods.common.preflight import of_same_vocabulary, preflight, require_training_tasks
from rl.methods.common.rollout_source import RolloutSource, new_dispatcher
from rl.trainer.actors import RunActors
from rl.trainer.batches import BatchSource
from rl.trainer.prepared import Prepared


class Reinforcement(Method[StageConfig]):
    """Reinforcement learning on the recipe's environments, with its `algorithm`. A recipe without stages is this."""

    def prepare(self, recipe: Recipe) -> Prepared:
        prepared, renderer, _ = preflight(recipe)
        prepared.warnings += try_algorithm(recipe.algorithm)
        if not recipe.serves:
            require_training_tasks(prepared)
        elif not prepared.held_out:
            raise UserError(
                "envs: the gate needs held-out tasks.\nGive an environment some, such as with `eval: FILE`."
            )

        prepared.needs_reference = recipe.algorithm.needs_reference
        prepared.critic = critic = recipe.algorithm.critic
        if critic and critic.model:
            remedy = "Use a model of the same family."
            prepared.critic_model = of_same_vocabulary("algorithm.critic.model", critic.model, renderer, remedy)
        return prepared

    def batch_source(self, prepared: Prepared, actors: RunActors) -> BatchSource:
        return RolloutSource(prepared, new_dispatcher(prepared, actors), actors.learner)
