"""`rl check --plan`: judges each stage as it is written, and proposes the overrides that suit the cluster."""

import itertools
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.learner.memory import GIB
from rl.methods.common.parallel_checks import require_parallelism
from rl.methods.recipes import method_of
from rl.orchestrator.placement import place_actors
from rl.runs.monitoring.display import Display
from rl.trainer.prepared import Prepared
from rl.workflows.pipeline.linking import Pipeline, in_stage
from rl.workflows.planning import counted, place_stage, sharing_in, shortfalls, show_memory, stage_needs
from rl.workflows.sizing.choices import Choice, choices
from rl.workflows.sizing.hardware import Hardware
from rl.workflows.sizing.needs import USABLE
from rl.workflows.sizing.outline import outline
from rl.workflows.sizing.remedies import nothing_fits
from rl.workflows.sizing.search import Layout, Search


def propose(
    loaded: Recipe | Pipeline, written_stages: Collection[str], hardware: Hardware, display: Display
) -> list[str]:
    """Prints the plan, and returns its overrides. `written_stages` are the keys of the recipe's `stages`."""
    is_pipeline, overrides = isinstance(loaded, Pipeline), []
    display.say(f"Planning for {hardware}. A plan fills at most {USABLE * hardware.gpu_bytes / GIB:.1f} of each.")
    for name, recipes in _by_written_stage(loaded, written_stages):
        stages = []
        for recipe in recipes:
            with _naming(recipe, is_pipeline):
                stages.append(outline(recipe))
                display.say(f"\nStage {recipe.stage_name}" if is_pipeline else "", "bold")
                _show_as_written(stages[-1], hardware, display)
        with _naming(recipes[-1], is_pipeline):
            chosen = _choose(stages, hardware)
        _show_proposal(stages, chosen, hardware, display)
        overrides += [choice.override(f"stages.{name}." if name else "") for choice in chosen]

    display.say("\nTo use the proposal, add this to `rl train` or `rl submit`:", "green")
    display.say(f"  {shlex.join(overrides)}")
    return overrides


@contextmanager
def _naming(recipe: Recipe, is_pipeline: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise (in_stage(recipe.stage_name, error) if is_pipeline else error) from None


def _by_written_stage(loaded: Recipe | Pipeline, written: Collection[str]) -> Iterator[tuple[str, list[Recipe]]]:
    """An entry of `stages` that first samples its data becomes two stages, and an override reaches both."""
    if isinstance(loaded, Recipe):
        if method_of(loaded).runs_loop:
            yield next(iter(written), ""), [loaded]
        return
    together = []
    for name in loaded.stages:
        recipe = loaded.for_checking(name)
        if method_of(recipe).runs_loop:
            together.append(recipe)
        if name in written and together:
            yield name, together
            together = []


def _choose(stages: list[Prepared], hardware: Hardware) -> list[Choice]:
    """The last stage trains, and any before it samples its data."""
    *earlier, last = (Search(prepared, hardware) for prepared in stages)
    sampling = [choice for search in earlier for choice in choices(search, next(_layouts(search)))]
    for layout in _layouts(last):
        chosen = choices(last, layout)
        if not last.demand.has_engines:  # Then the keys of the engines are free for the stage that samples.
            chosen = list({choice.key: choice for choice in (*sampling, *chosen)}.values())
        if all(_fits_as_written(_applied(search.prepared, chosen), hardware) for search in earlier):
            return chosen
    raise UserError(
        f"its sampling and its training each fit {hardware}, but not with the same engines.\n"
        "Write the sampling as a stage of its own, with use: rejection_sampling."
    )


def _layouts(search: Search) -> Iterator[Layout]:
    search.require_supported()
    layouts = search.layouts()
    best = next(layouts, None)
    if best is None:
        raise UserError(nothing_fits(search))
    return itertools.chain([best], layouts)


def _applied(prepared: Prepared, chosen: list[Choice]) -> Prepared:
    recipe = prepared.recipe
    for choice in chosen:
        if prepared.has_learner or choice.keys[0] != "learner":
            recipe = recipe.with_value(choice.keys, choice.value)
    return replace(prepared, recipe=recipe)


def _faults(prepared: Prepared, hardware: Hardware, display: Display) -> list[str]:
    """Why the stage would not start on this hardware, or would run out of memory."""
    recipe = prepared.recipe
    cluster = hardware.cluster(prepared.demand.resources, recipe.is_local)
    try:
        require_parallelism(prepared.model, recipe)
        placement = place_stage(prepared, cluster, display)
    except UserError as error:
        return [str(error).splitlines()[0]]
    if placement.device != "cuda":
        return ["It has device: cpu, and would leave the GPUs idle."]
    return shortfalls(prepared, cluster, placement)


def _fits_as_written(prepared: Prepared, hardware: Hardware) -> bool:
    return not _faults(prepared, hardware, Display())


def _show_as_written(prepared: Prepared, hardware: Hardware, display: Display) -> None:
    shape = prepared.workload.policy
    size = _billions(shape.parameters.total) + " parameters"
    if shape.experts:
        size += f" ({_billions(shape.active_parameters)} for each token)"
    display.say(f"{prepared.model.name}: {size}, in sequences of up to {prepared.max_seq_len:,} tokens")
    if faults := _faults(prepared, hardware, display):
        display.say("As written, it does not fit:", "yellow")
        for fault in faults:
            display.say(f"  {fault}", "yellow")
        return

    cluster = hardware.cluster(prepared.demand.resources, prepared.recipe.is_local)
    placement = place_actors(prepared.demand, cluster, prepared.memory(hardware.gpu_bytes))
    needs = stage_needs(prepared, hardware.gpu_bytes, sharing_in(placement))
    is_tight = not all(need.fits_with_margin(hardware.gpu_bytes) for need in needs)
    verdict = f"fits with less than {1 - USABLE:.0%} to spare" if is_tight else "fits"
    used = sum(bundle.get("GPU", 0) for bundle in placement.bundles)
    sizes = ", ".join(f"{need.role} needs {need.bytes / GIB:.1f} GiB" for need in needs)
    display.say(f"As written, it {verdict}, on {used:g} of {counted(hardware.count, 'GPU')}: {sizes}.")


def _billions(parameters: float) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"


def _show_proposal(stages: list[Prepared], chosen: list[Choice], hardware: Hardware, display: Display) -> None:
    display.say()
    display.table([["Proposed", "Why"], *([choice.override(), choice.reason] for choice in chosen)])
    for stage in stages:
        prepared = _applied(stage, chosen)
        cluster = hardware.cluster(prepared.demand.resources)
        placement = place_actors(prepared.demand, cluster, prepared.memory(hardware.gpu_bytes))
        display.say(f"\nIn the stage {prepared.recipe.stage_name}:" if len(stages) > 1 else "")
        show_memory(prepared, cluster, display, placement)
        idle = hardware.count - round(sum(bundle.get("GPU", 0) for bundle in placement.bundles))
        if idle:
            display.say(f"It leaves {counted(idle, 'GPU')} free, since no layout that uses them looks faster.")
