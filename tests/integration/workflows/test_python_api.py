"""`rl.train`, `rl.check`, `rl.evaluate` and `rl.load_run`, as a script or a notebook calls them."""

import asyncio
import functools
import gc
import logging
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas
import psutil
import pydantic
import pytest

import rl
from rl.workflows.loading import load_recipe
from tests.support import models
from tests.support.runs import wait_for


class Counting(rl.Env):
    def __init__(self, count: int = 6):
        self.count = count

    def tasks(self, split):
        return [rl.Task(f"{split} {n}", f"{split}: what is {n}?", {"n": n}) for n in range(self.count)]


def length(episode, *, scale: float = 1.0):
    return scale * len(episode.completion)


@pytest.fixture
def recipe(project, tiny):
    return {
        "model": tiny,
        "run_dir": project / "run",
        "runtime": "local",
        "steps": 2,
        "envs": {"toy": {"use": Counting(), "graders": {"length": length}}},
        "algorithm": {"group_size": 4, "groups_per_step": 2},
        "rollout": {"max_new_tokens": 4},
    }


def test_objects_train_as_they_are_and_the_run_reads_into_pandas(recipe):
    graded, lock, shapes = [], threading.Lock(), []

    def remembering(episode):
        with lock:  # Which could not be pickled.
            graded.append(episode.task.id)
        return len(set(episode.completion))

    def loss(tokens):
        shapes.append(tokens.mask.shape)
        return -tokens.advantages * tokens.logprobs

    run = rl.train(
        recipe, {"envs.toy.graders.own": remembering, "algorithm.loss": loss}, {"seed": np.int64(3)}, "steps=3"
    )
    metrics = pandas.DataFrame(run.metrics)
    assert list(metrics["step"]) == [1, 2, 3] and metrics["reward"].gt(0).all()
    assert len(graded) >= 24 + 12 and len(shapes) > 3
    assert [row["step"] for row in run.evals] == [0, 3] and models.load(run.model)
    assert run == rl.load_run("run") and run.status == "finished" and run.recipe["seed"] == 3
    assert run.recipe["envs"]["toy"]["use"] == f"<{__name__}.Counting>"
    episodes = list(run.episodes())
    assert [episode["step"] for episode in episodes] == [1] * 8 + [2] * 8 + [3] * 8
    assert set(episodes[0]["scores"]) == {"length", "own"} and len(list(run.episodes(3, "eval"))) == 6


def test_it_works_inside_a_running_loop_and_the_same_call_resumes(recipe, capsys):
    async def notebook_cell():
        loop = asyncio.get_running_loop()
        runs = rl.train(recipe).metrics, rl.train(recipe, "steps=3").metrics
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is loop
        return runs

    first, second = asyncio.run(notebook_cell())
    assert second[:2] == first and len(second) == 3 and "Resuming from step 2" in capsys.readouterr().out


def test_it_works_off_the_main_thread(recipe):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(rl.train(recipe)))
    thread.start()
    thread.join(120)
    assert len(runs[0].metrics) == 2


def test_the_callers_process_is_left_as_it_was(recipe):
    rl.train(recipe, "run_dir=first")  # Libraries set themselves up at their first use.

    def state():
        loggers = [list(logging.getLogger(name).handlers) for name in (None, "transformers")]
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return (
            dict(os.environ),
            loggers,
            handlers,
            gc.get_threshold(),
            gc.get_freeze_count() > frozen,
            set(psutil.Process().children()),
        )

    frozen, threads = gc.get_freeze_count(), threading.active_count()
    before = state()
    rl.train(recipe, "deterministic=true")
    assert state() == before
    wait_for(lambda: threading.active_count() <= threads, timeout_s=20)


def test_ctrl_c_saves_and_is_no_exception(recipe):
    def impatient(episode):
        if max(episode.calls[0].versions, default=0) >= 2 and not pressed:
            pressed.append(signal.raise_signal(signal.SIGINT))
        return len(episode.completion)

    pressed = []
    with pytest.raises(KeyboardInterrupt, match="is saved, and the same command resumes"):
        rl.train(recipe, {"envs.toy.graders.length": impatient}, "steps=50", "rollout.max_staleness=0")
    assert rl.load_run("run").status == "stopped" and len(rl.load_run("run").metrics) == 2


@pytest.mark.parametrize(
    ("env", "grader", "tasks", "scale"),
    [
        (Counting, {"use": length, "scale": 2}, 6, 2),
        ({"use": Counting, "count": 3}, functools.partial(length, scale=3), 3, 3),
        (Counting(4), lambda episode: len(episode.completion), 4, 1),
    ],
)
def test_classes_instances_and_functions_take_their_options(project, env, grader, tasks, scale):
    (row,) = rl.evaluate(
        "recipe.yaml", {"envs.toy": env, "envs.toy.graders.digits": grader}, "runtime=local", episodes="all.jsonl"
    )
    lengths = pandas.read_json(project / "all.jsonl", lines=True)["completion"].str.len()
    assert row["n"] == tasks and row["score"] == pytest.approx(scale * lengths.mean())


def test_an_instance_keeps_its_traits_and_a_tool_can_be_a_function(recipe):
    @rl.grader(group=True)
    class Rank:
        def __call__(self, episodes):
            return list(range(len(episodes)))

    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    env = {"use": "tools", "eval": "test.jsonl", "tools": [add], "graders": {"length": Rank()}}
    (row,) = rl.evaluate(recipe, {"envs.toy": env}, "eval.samples=3", episodes="all.jsonl", show=None)
    assert row["score"] == 1 and '"name": "add"' in recipe["run_dir"].with_name("all.jsonl").read_text()


def test_variants_are_compared_with_the_first(recipe):
    plain, doubled = rl.evaluate(recipe, variants={"doubled": "envs.toy.graders.length.scale=2"})
    assert doubled["score"] == 2 * plain["score"] and doubled["difference"]["mean"] == pytest.approx(plain["score"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"stepz": 1}, "Did you mean steps"),
        ({"model": models.build()}, "model is a LlamaForCausalLM, which a recipe cannot hold"),
        ({"envs.toy.count": 2}, r"envs\.toy\.count: .*Counting> has no such option"),
        ({"envs.toy.use": length}, "is not an environment"),
        (
            {"runtime": "ray", "envs.toy.graders.length": functools.partial(length, scale=threading.Lock())},
            "cannot be sent",
        ),
        ({"learner.ranks": 2}, "there is one process"),
        (["steps=1"], "Give each by itself"),
    ],
)
def test_bad_input_raises_a_user_error(recipe, override, message):
    with pytest.raises(rl.UserError, match=message):
        rl.check(recipe, override)


def test_a_stored_recipe_says_that_its_objects_are_missing(recipe):
    run = rl.train(recipe, "steps=1")
    with pytest.raises(rl.UserError, match="was given as a Python object"):
        rl.check(run.path / "config.yaml")
    with pytest.raises(rl.UserError, match=r"has no run\.json"):
        rl.load_run("nowhere")


def test_a_loaded_recipe_is_frozen_and_a_given_dict_is_left_alone(recipe):
    before = repr(recipe)
    loaded = load_recipe(recipe, ["rollout.temperature=0.5"])
    assert repr(recipe) == before
    for section, key in ((loaded, "steps"), (loaded.rollout, "temperature"), (loaded.envs["toy"], "timeout_s")):
        with pytest.raises(pydantic.ValidationError, match="frozen"):
            setattr(section, key, 1)


def test_importing_rl_and_reading_a_run_need_no_torch():
    code = "import sys, rl; rl.load_run, rl.Env, rl.grader; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "set()\n"


def test_an_edit_to_a_plugins_file_reaches_the_next_call(project):
    for value in (0.25, 0.75):
        (project / "edited.py").write_text(f"def constant(episode):\n    return {value}\n")
        (row,) = rl.evaluate("recipe.yaml", "runtime=local", "envs.toy.graders.digits=edited.py:constant")
        assert row["score"] == value


def test_a_callable_instance_has_its_options_checked(recipe):
    class Needy:
        def __call__(self, episode, *, word: str):
            return float(word in episode.completion)

    with pytest.raises(rl.UserError, match="word is missing"):
        rl.check(recipe, {"envs.toy.graders.length": Needy()})
    rl.check(recipe, {"envs.toy.graders.length": {"use": Needy(), "word": "a"}})
