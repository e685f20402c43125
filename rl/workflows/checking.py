"""`rl.check` and `rl check`: everything that can be known before a run starts."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from rl.config.load import Override, RecipeSource, read_interpolated
from rl.config.paths import run_location
from rl.config.recipe import Recipe
from rl.core.buckets import is_url, require_writable
from rl.core.debugging import run_plugins
from rl.core.environment import called_from
from rl.core.errors import UserError
from rl.methods.recipes import method_of
from rl.orchestrator.cluster import Cluster, this_machine, uses_this_machine
from rl.rollout.frozen import declared
from rl.runs.monitoring.display import Display
from rl.runs.storage.opening import open_run
from rl.trainer.prepared import Prepared
from rl.workflows.audit import audit
from rl.workflows.branching import pending_branch
from rl.workflows.cluster_check import check_cluster
from rl.workflows.inputs import with_models, with_temporary_models
from rl.workflows.loading import load_serving, load_training
from rl.workflows.pipeline.gates import require_measurable
from rl.workflows.pipeline.linking import Pipeline, in_stage
from rl.workflows.planning import (
    checked_placement,
    known_shortfalls,
    show_memory,
    show_placement,
    warn_for_assumed_gpus,
)
from rl.workflows.references import BUDGET_S, check_references
from rl.workflows.resuming import resolve
from rl.workflows.sizing.hardware import Hardware
from rl.workflows.sizing.proposal import propose
from rl.workflows.stage import Connect, fetch_models, one_cluster, prepare_stage, require_room, show_data


def check(
    recipe: RecipeSource,
    *overrides: Override,
    rewards: bool = False,
    cluster: bool = False,
    serve: bool = False,
    budget_s: float = BUDGET_S,
    plan: bool = False,
    gpus: str | None = None,
    gpus_per_node: int | None = None,
) -> list[str] | None:
    """Validates a recipe's keys, data, plugins and resources, as `rl check` does. Raises `UserError` at a fault.

    `rewards` also tries right answers and cheap tricks on the graders. `cluster` also loads the model, and tries an
    update on this hardware. `serve` checks it for `rl serve` instead of for training. `budget_s` is the time for
    grading the rows' own references, in each stage.

    `gpus`, such as `"16xH100"`, judges it for another cluster, whose nodes have `gpus_per_node` each, or 8. `plan`
    reads only the recipe and the model's config.json, and returns the overrides that suit the GPUs.
    """
    with called_from("python"):
        _require_compatible(plan, gpus, gpus_per_node, rewards, cluster)
        described = None if gpus is None else Hardware.parse(str(gpus), gpus_per_node)
        display = Display()
        loaded = load_serving(recipe, overrides) if serve else load_training(recipe, overrides)
        with one_cluster(display) as connect:
            if plan:
                written_stages = read_interpolated(recipe, overrides).values.get("stages") or {}
                hardware = described or Hardware.of(own_cluster(False, connect))
                outlined = with_models(loaded) if isinstance(loaded, Recipe) else loaded
                return propose(outlined, written_stages, hardware, display)
            if is_url(loaded.run_dir) and not described:  # Another cluster reaches the bucket with its own keys.
                require_writable(str(loaded.run_dir))

            is_pipeline, fits = isinstance(loaded, Pipeline), True
            for prepared in prepare_all(loaded):
                name = prepared.recipe.stage_name
                if is_pipeline:
                    display.say(f"\nStage {name}", "bold")
                try:
                    fits &= _check_stage(prepared, display, rewards, cluster, connect, described)
                    with declared(prepared.recipe.frozen, load=False):
                        check_references(prepared, display, budget_s)
                except UserError as error:
                    raise (in_stage(name, error) if is_pipeline else error) from None
        where = f" on {described}" if described else ""
        verdict = f"is ready to {'serve' if serve else 'train'}{where}"
        if not fits:
            verdict = f"is valid, but by estimate it runs out of memory{where}"
        display.say(f"The recipe {verdict}. Its run folder is {loaded.run_dir}", "green" if fits else "yellow")
    return None


def _require_compatible(plan: bool, gpus: str | None, per_node: int | None, rewards: bool, cluster: bool) -> None:
    if per_node is not None and gpus is None:
        raise UserError(
            "--gpus-per-node describes the GPUs of --gpus, which is missing.\nAdd it, as in --gpus 16xH100."
        )
    if cluster and gpus is not None:
        raise UserError("--cluster tries the hardware here, but --gpus describes another.\nUse one of them.")
    if plan and (cluster or rewards):
        flag = "--cluster" if cluster else "--rewards"
        raise UserError(f"--plan reads no data or weights, which {flag} needs.\nPlan first, and then check the result.")


def own_cluster(is_local: bool, connect: Connect) -> Cluster:
    """Ray is joined only if that is the way to learn its resources."""
    return this_machine(is_local) if uses_this_machine(is_local) else connect(is_local)


def _check_stage(
    prepared: Prepared, display: Display, rewards: bool, hardware: bool, connect: Connect, described: Hardware | None
) -> bool:
    """Returns whether the stage fits its GPUs by estimate. Any other fault is an error."""
    recipe, hardware = prepared.recipe, hardware and prepared.has_learner
    if described:
        cluster = described.cluster(prepared.demand.resources, recipe.is_local)
    elif hardware:
        fetch_models(prepared, display)
        cluster = connect(recipe.is_local)
    else:
        cluster = own_cluster(recipe.is_local, connect)
    show_memory(prepared, cluster, display)
    warn_for_assumed_gpus(prepared, cluster, display)
    if recipe.device == "cuda" and not any(node.get("GPU") for node in cluster.nodes):
        display.say("To check it for a cluster that you are not on, name its GPUs, as in --gpus 8xH100.")
    placement = checked_placement(prepared, cluster, display)
    show_placement(prepared, placement, display)
    show_data(prepared, display)
    if hardware:
        run_plugins(check_cluster(prepared, placement, cluster, display), recipe.is_local)
    if rewards:
        _audit_rewards(prepared, display)
    return not known_shortfalls(prepared, cluster, placement)


def _audit_rewards(prepared: Prepared, display: Display) -> None:
    with with_temporary_models(prepared.recipe, ["frozen"]) as recipe:
        if any(frozen._pending for frozen in recipe.frozen.values()):
            display.warn("Its rewards cannot be audited, since an earlier stage trains their model.")
            return
        with declared(recipe.frozen):
            audit(prepared, display)


def prepare_all(loaded: Recipe | Pipeline, place: bool = False) -> list[Prepared]:
    """The stages that have actors, checked as far as they can be before any has run. `place` also fits them here."""
    if isinstance(loaded, Recipe):
        prepared = prepare_gated(loaded, {})
        return [prepared] if method_of(loaded).runs_loop else []

    earlier: dict[Path | str, Prepared] = {}
    found = []
    for name in loaded.stages:
        try:
            prepared = earlier[loaded.folder(name)] = prepare_gated(loaded.for_checking(name), earlier)
            if method_of(prepared.recipe).runs_loop:
                found.append(prepared)
                if place:
                    require_room(prepared)
        except UserError as error:
            raise in_stage(name, error) from error
    return found


def prepare_gated(recipe: Recipe, earlier: Mapping[Path | str, Prepared]) -> Prepared:
    """Also makes sure that the stage will have the scores that its gate and its options name."""
    prepared, method = prepare_stage(recipe), method_of(recipe)
    runs = [run_location(path) for key in method.options_taking("runs") for path in getattr(recipe.stage, key)]
    if runs:
        prepared.scores = _shared_scores(runs, earlier)
        _require_comparable([earlier[path].recipe for path in runs if path in earlier], prepared.scores)
    pending_branch(prepared)  # It refuses one that cannot be made.
    method.require_scores(prepared.scores)
    require_measurable(recipe.stage_name, recipe.stage.gate, prepared.scores)
    return prepared


def _shared_scores(runs: list[Path | str], earlier: Mapping[Path | str, Prepared]) -> list[str]:
    def scores_of(path: Path | str) -> list[str]:
        if path in earlier:
            return earlier[path].scores
        return list(dict.fromkeys(row["env"] for row in open_run(path).rows("evals")))

    first, *others = map(scores_of, runs)
    shared = [env for env in first if all(env in other for other in others)]
    if not shared:
        raise UserError("nothing is evaluated by all the stages that it chooses among.\nGive `envs` held-out tasks.")
    return shared


def _require_comparable(recipes: list[Recipe], envs: list[str]) -> None:
    for env in envs:
        graders = {recipe.stage_name: resolve(recipe)["envs"].get(env, {}).get("graders") for recipe in recipes}
        for (name, own), (other, theirs) in itertools.pairwise(graders.items()):
            if own != theirs:
                raise UserError(
                    f"{name} and {other} grade {env} differently, so their scores cannot be compared.\n"
                    "Give them the same graders, or choose among fewer stages, with `among`."
                )
