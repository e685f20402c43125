"""What was public in the last release, as `surface.json` has it, still is. More may have been added."""

import json
from pathlib import Path

import pytest

from rl.core.plugins import Plugin
from rl.workflows.loading import load_recipe, load_training
from tests.compat import surface

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_text())


def assert_takes_the_same_calls(now, then):
    """Old parameters keep their names, defaults and positions, and new ones are optional."""
    positional = [parameter for parameter in then if parameter[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in then if parameter not in now] == []
    added = [parameter for parameter in now if parameter not in then]
    assert [name for name, kind, default in added if default == "required" and not kind.startswith("VAR")] == []


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_signature_fields_and_members(name):
    now, then = surface.names()[name], RELEASED["names"][name]
    if "parameters" in then:
        assert_takes_the_same_calls(now["parameters"], then["parameters"])
    assert set(now.get("fields", ())) >= set(then.get("fields", ()))
    for member, was in then.get("members", {}).items():
        assert now["members"][member].get("async") == was.get("async"), member
        assert_takes_the_same_calls(now["members"][member].get("parameters", []), was.get("parameters", []))


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command, monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    assert surface.commands()[command].items() >= RELEASED["commands"][command].items()


@pytest.mark.parametrize("plugin", RELEASED["plugins"])
def test_a_shipped_plugin_keeps_its_options_and_a_preset_its_keys(plugin):
    target = Plugin(*plugin.split()).load()
    if isinstance(target, dict):
        assert target == RELEASED["plugins"][plugin]
    else:
        defaults = {name: default for name, _, default in surface.parameters(target)}
        assert defaults.items() >= RELEASED["plugins"][plugin].items()


def test_routes_and_metrics_keep_their_names():
    assert set(surface.routes()) >= set(RELEASED["routes"])
    assert set(surface.metrics()) >= set(RELEASED["metrics"])


def holder_of(section, key):
    """The section that holds the key, and the key's name there. A `*` stands for the entry named `x`."""
    *path, last = key.replace("*", "x").split(".")
    for part in path:
        section = section[part] if isinstance(section, dict) else getattr(section, part)
    return section, last


def default_of(section, key):
    section, last = holder_of(section, key)
    field = type(section).model_fields[last]
    if field.is_required():
        return "required"
    return json.loads(json.dumps(field.default, default=lambda value: value.model_dump(mode="json")))


def test_every_recipe_key_keeps_its_default(project):
    every_section = [
        "envs={toy: null, x: {use: arithmetic, curriculum: true, graders: {x: exact}}}",
        "frozen.x={model: any, url: 'http://127.0.0.1:1'}",
        "algorithm={use: ppo, correction: truncated, refill: true, overlong: true}",
        "learner.lora=true",
        "metrics.wandb=true",
        "serve.graders.x=exact",
        "tune.proposer.model=x",
    ]
    recipe = load_recipe("recipe.yaml", every_section)
    assert {key: default_of(recipe, key) for key in RELEASED["recipe"]} == RELEASED["recipe"]
    assert {key: default_of(recipe.learner.lr, key) for key in RELEASED["schedule"]} == RELEASED["schedule"]


@pytest.mark.parametrize(
    "key", ["rollout.temperature", "algorithm.critic.clip", "algorithm.critic.weight", "algorithm.overlong.penalty"]
)
def test_a_number_that_may_be_a_schedule_still_reads_as_a_float(project, key):
    sections = "algorithm={use: ppo, overlong: true}"
    assert getattr(*holder_of(load_recipe("recipe.yaml", [sections]), key)) == RELEASED["recipe"][key]
    assert getattr(*holder_of(load_recipe("recipe.yaml", [sections, f"{key}=0.7"]), key)) == 0.7


@pytest.mark.parametrize("use", RELEASED["stages"])
def test_every_key_of_a_stage_keeps_its_default(project, use):
    needed = {key: "some" for key, default in RELEASED["stages"][use].items() if default == "required"}
    stage = load_training("recipe.yaml", [f"stages.x={needed | {'use': use, 'gate': {'min_score': 0}}}"]).stage
    assert {key: default_of(stage, key) for key in RELEASED["stages"][use]} == RELEASED["stages"][use]
