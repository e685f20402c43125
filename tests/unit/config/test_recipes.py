"""Recipes, and what `rl check` finds before any weights load."""

import shutil

import pytest

from rl.cli import main
from rl.config.layers import shipped_recipes
from rl.core.errors import UserError
from rl.core.secrets import without_secrets
from rl.workflows.loading import load_recipe, load_training
from rl.workflows.stage import prepare_stage
from rl_envs.arithmetic import Arithmetic
from rl_envs.prompts import fill
from tests.support.helpers import write, write_rows


def test_exponents_are_numbers_in_files_and_overrides(project):
    assert load_recipe("recipe.yaml").learner.lr.value == 0.003
    assert load_recipe("recipe.yaml", ["learner.lr=1e-6"]).learner.lr.value == 1e-6


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.max_stalenes=1", "rollout.max_stalenes: there is no such key. Did you mean max_staleness?"),
        ("lr=1e-5", "Did you mean learner.lr?"),
        ("algorithm.kl_coef=0.1", "Did you mean algorithm.kl?"),
        ("algorithm.loss=my_graders.py:digits", "algorithm.loss: "),
        ("envs.toy.graders.digits=rl.algorithms.advantages:centred", "'Episode' object has no attribute"),
        ("step=3", "Did you mean steps?"),
        ("envs.toy.promt=x", "envs.toy.promt: dataset has no such option. Did you mean prompt?"),
        ("envs.toy.graders.digits.wieght=2", "Did you mean weight?"),
        ("envs.toy.graders.digits.scale=big", "envs.toy.graders.digits.scale is 'big'"),
        ("envs.toy.use=datset", "Did you mean dataset?"),
        ("envs.toy.graders.digits.use=my_graders.py:digit", "Did you mean digits?"),
        ("envs.toy.graders.digits.use=other.py:digits", "other.py does not exist"),
        ("envs.toy.graders=null", "envs.toy.graders: this is missing"),
        ("envs.toy.train=nowhere.jsonl", "nowhere.jsonl cannot be read"),
        (
            "envs.toy.prompt={problem}",
            "line 1: the prompt uses {problem}, but this row has: question, answer.\nChange envs.toy.prompt",
        ),
        (
            "envs.toy.graders.x={use: exact, column: label}",
            "it reads the column 'label', but this row has: question, answer",
        ),
        ("algorithm.use=grpo2", "Did you mean grpo?"),
        ("algorithm.group_size=1", "algorithm.group_size"),
        ("steps=0", "steps is 0"),
        ("rollout.top_p=0", "rollout.top_p is 0"),
        ("rollout.top_k=1", "Training needs varied replies"),
        ("rollout.top_k=50000", "use 8192 or less"),
        ("rollout.temperature=0", "Training needs varied replies"),
        ("rollout.max_new_tokens=5000", "leaves no room for a prompt"),
        ("rollout.engines=1000", "1000 engine x 0.25"),
        ("rollout.pipeline_parallel=2", "does not support this"),
        ("algorithm.advantage=gae", "algorithm.critic goes with"),
        ("algorithm.minibatches=17", "only 16 episodes"),
        ("algorithm.refill={grader: digit}", "Did you mean digits?"),
        ("learner.lr={schedule: cosin}", "learner.lr.schedule is 'cosin'"),
        ("learner.lr=-1", "learner.lr is -1"),
        ("learner.lora={targets: qproj}", "Did you mean q_proj?"),
        ("learner={offload: all, zero_stage: 2}", "needs zero_stage 3"),
        ("learner.deepspeed={zero_optimization: {stage: 3}}", "set learner.zero_stage"),
        ("rollout.vllm={logprobs_mode: raw_logprobs}", "cannot be passed through"),
        ("model=./nowhere", "does not exist"),
        ("learner", "Write key=value"),
    ],
)
def test_bad_input_exits_2_with_cause_and_remedy(project, capsys, override, message):
    for command in ("check", "train"):
        assert main([command, "recipe.yaml", "device=cpu", "envs.toy.eval=null", override]) == 2
        error = capsys.readouterr().err
        assert message in error and len(error.splitlines()) <= 4
    assert not (project / "run").exists()


def test_invalid_yaml_names_the_line(project):
    write(project / "bad.yaml", "model: a\nsteps: 1\nsteps: 2\n")
    with pytest.raises(UserError, match=r"bad\.yaml, line 3"):
        load_recipe("bad.yaml")


def test_check_reads_no_weights(project, tiny, capsys):
    shutil.copytree(tiny, project / "model")
    (project / "model" / "model.safetensors").write_text("not weights")
    assert main(["check", "recipe.yaml", "model=model"]) == 0
    assert "toy: 20 training tasks, 12 of 12 held-out tasks" in capsys.readouterr().out


def test_a_late_row_without_the_graders_column_is_found(project):
    write_rows(
        project / "train.jsonl",
        [{"question": f"Q{n}", "answer": n} for n in range(411)] + [{"question": "Q"}],
    )
    with pytest.raises(UserError, match=r"train\.jsonl, line 412: the grader right .* 'answer'"):
        prepare_stage(load_recipe("recipe.yaml", ["envs.toy.graders.right=exact"]))


def test_long_prompts_are_counted_and_named_and_never_cut(project):
    write_rows(project / "train.jsonl", [{"question": f"{n}" + "Z" * 2000 * (n in (7, 30))} for n in range(40)])
    with pytest.raises(
        UserError,
        match=r"2 train prompts are longer \(train\.jsonl, line 8: 2,0\d\d tokens; train\.jsonl, line 31",
    ):
        prepare_stage(load_recipe("recipe.yaml"))
    prepared = prepare_stage(load_recipe("recipe.yaml", ["rollout.long_prompts=drop"]))
    assert len(prepared.train["toy"]) == 38 and "line 31" in prepared.warnings[0]


def test_extending_keeps_paths_relative_to_the_file_that_gave_them(project):
    write(
        project / "deeper" / "child.yaml",
        """
        extends: ../recipe.yaml
        run_dir: runs/seed-${seed}
        seed: 3
        learner: {lr: null}
        envs:
          toy:
            eval: own.jsonl
            prompt: 'It costs ${seed} or ${ more: \\boxed{}'
        """,
    )
    recipe = load_recipe("deeper/child.yaml")
    options = recipe.envs["toy"].plugin.options
    assert (options["train"], options["eval"]) == (
        str(project / "train.jsonl"),
        str(project / "deeper/own.jsonl"),
    )
    assert options["prompt"] == "It costs ${seed} or ${ more: \\boxed{}"
    assert (recipe.run_dir, recipe.learner.lr.value, recipe.steps) == (str(project / "runs/seed-3"), 1e-6, 4)


def test_changing_use_discards_options_and_null_removes_an_entry(project):
    overrides = ["envs.toy.use=arithmetic", "envs.toy.graders.right=math", "envs.toy.graders.digits=null"]
    env = load_recipe("recipe.yaml", overrides).envs["toy"]
    assert (env.plugin.options, list(env.graders)) == ({}, ["right"])


def test_recipes_that_extend_each_other_are_refused(project):
    write(project / "a.yaml", "extends: b.yaml")
    write(project / "b.yaml", "extends: a.yaml")
    with pytest.raises(UserError, match="circle"):
        load_recipe("a.yaml")


def test_a_plugin_loads_from_a_module_beside_the_recipe(project):
    write(project / "own_package" / "scoring.py", "def one(episode): return 1.0")
    recipe = load_recipe("recipe.yaml", ["envs.toy.graders.digits=own_package.scoring:one"])
    assert not prepare_stage(recipe).warnings


def test_only_columns_are_substituted():
    template = r'{a} ${price} \boxed{} \boxed{a} \frac{a}{b} {"k": 1} {{a}} {two words}'
    expected = r'{b} ${price} \boxed{} \boxed{a} \frac{a}{b} {"k": 1} {a} [1]'
    assert fill(template, {"a": "{b}", "two words": [1]}) == expected


def test_secrets_stay_out_of_the_stored_recipe():
    assert without_secrets({"judge": {"api_key": "k", "max_new_tokens": 3}}) == {
        "judge": {"api_key": "<secret>", "max_new_tokens": 3}
    }


def test_arithmetic_splits_are_disjoint_even_with_operands_swapped():
    train, held_out = (
        {frozenset(task.id.split()) for task in Arithmetic().tasks(split)} for split in ("train", "eval")
    )
    assert len(held_out) > 120 and not train & held_out
    assert all(int(task.data["answer"]) == eval(task.id) for task in Arithmetic().tasks("eval"))


@pytest.mark.parametrize("name", sorted(shipped_recipes()))
def test_shipped_recipes_load(name):
    assert str(load_training(name).run_dir).endswith(name)


def test_a_pipeline_without_shared_environments_cannot_be_evaluated():
    with pytest.raises(UserError, match="stages share none"):
        load_recipe("rlhf")


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("{value: 4, warmup: 4}", {0: 1, 3: 4, 10: 4}),
        ("{schedule: linear, value: 4, final: 2, steps: 4}", {0: 4, 2: 3, 4: 2, 9: 2}),
        ("{schedule: cosine, value: 4, warmup: 2}", {0: 2, 2: 4, 4: 2 + 2**0.5, 6: 2, 10: 0}),
        ("{schedule: wsd, value: 4, warmup: 2, decay: 4}", {0: 2, 2: 4, 6: 4, 8: 2, 10: 0}),
    ],
)
def test_every_annealed_number_takes_the_same_schedules(project, schedule, expected):
    keys = ["learner.lr", "algorithm.kl", "algorithm.entropy", "envs.toy.weight", "envs.toy.graders.digits.weight"]
    recipe = load_recipe("recipe.yaml", [f"{key}={schedule}" for key in keys])
    algorithm, env = recipe.algorithm, recipe.envs["toy"]
    for number in (recipe.learner.lr, algorithm.kl, algorithm.entropy, env.weight, env.graders["digits"].weight):
        assert {step: number.at(step, 10) for step in expected} == pytest.approx(expected)
