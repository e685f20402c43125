import json
import math
import subprocess
import sys
from collections import defaultdict

import pyarrow
import pyarrow.parquet
import pytest

import rl
from rl.runs.storage.files import read_lines
from rl_envs import gym, tasksets
from rl_graders.foreign import Trl, Verl
from tests.support import runs
from tests.support.foreign import REWARDS, TASKSET, needs, reply, trl_rewards, verifiers_reward
from tests.support.helpers import episode, grade, write, write_rows


@pytest.fixture
def rewards(tmp_path):
    return write(tmp_path / "rewards.py", REWARDS)


@pytest.fixture
def taskset(tmp_path):
    return f"{write(tmp_path / 'echoes.py', TASKSET)}:Echoes"


def values(scores):
    return [score.value if score.applies else math.nan for score in scores]


@pytest.mark.parametrize("prompt", ["Hello", [{"role": "user", "content": "Hello"}]])
def test_a_trl_function_gets_the_arguments_that_trl_passes(rewards, prompt):
    row, texts, ids = {"prompt": prompt, "completion": "x", "level": 3}, ["<think>a</think>b", "c"], [[1, 2], [3]]
    function = rl.load_function(f"{rewards}:arguments")
    trl_rewards(function, row, texts, ids)
    theirs = function.seen
    Trl(f"{rewards}:arguments")([reply(rl.Task("t", prompt, row), *pair) for pair in zip(texts, ids, strict=True)])
    assert function.seen is not theirs and function.seen.keys() == theirs.keys()
    for name in theirs.keys() - {"trainer_state", "log_extra", "log_metric"}:
        assert function.seen[name] == theirs[name]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("think_format_reward", {}),
        ("accuracy_reward", {}),
        ("get_soft_overlong_punishment", {"max_completion_len": 6, "soft_punish_cache": 4}),
        ("get_repetition_penalty_reward", {"ngram_size": 2}),
    ],
)
def test_trls_own_functions_and_factories_give_trls_rewards(name, options):
    row = {"prompt": [{"role": "user", "content": "Half?"}], "solution": r"$\frac{1}{2}$"}
    texts, ids = [r"<think>Hm.</think>\boxed{\frac{1}{2}}", r"\boxed{3}"], [[1, 2], [1, 1, 1, 1, 1]]
    function = rl.load_function(f"trl.rewards:{name}")
    expected = trl_rewards(function(**options) if options else function, row, texts, ids)
    episodes = [reply(rl.Task("t", row["prompt"], row), *pair) for pair in zip(texts, ids, strict=True)]
    assert values(Trl(f"trl.rewards:{name}", **options)(episodes)) == pytest.approx(expected)
    assert len(set(expected)) == 2


def test_none_does_not_apply_and_what_is_logged_becomes_parts(rewards):
    episodes = [reply(rl.Task("t", "Hi", {"prompt": "Hi", "kind": k}), "ab1", [7]) for k in ("words", "sums")]
    applies, skipped = grade("trl", episodes, 1, function=f"{rewards}:letters", scale=2)
    assert (applies.value, applies.parts) == (4, {"batch": 2, "tokens": 1})
    assert (skipped.value, skipped.applies, skipped.error) == (0, False, None)


def test_what_a_trl_function_lacks_is_named_and_can_be_given(rewards):
    episodes = [reply(rl.Task("t", "Hi", {"prompt": "Hi"}), "a", [1], versions=[3])]
    with pytest.raises(rl.UserError, match=r"needs the column 'kind'.*optional_columns"):
        Trl(f"{rewards}:letters")(episodes)
    assert not Trl(f"{rewards}:letters", optional_columns=("kind",))(episodes)[0].applies
    with pytest.raises(rl.UserError, match=r"trainer_state\.max_steps"):
        Trl(f"{rewards}:late")(episodes)
    assert values(Trl(f"{rewards}:late", trainer_state={"max_steps": 12})(episodes)) == [0.25]
    with pytest.raises(rl.UserError, match="Did you mean scale"):
        Trl(f"{rewards}:letters", scal=2)
    with pytest.raises(rl.UserError, match="needs soft_punish_cache"):
        Trl("trl.rewards:get_soft_overlong_punishment", max_completion_len=6)


def test_a_verl_dict_gives_a_score_and_numeric_parts(rewards):
    row = {"data_source": "sums", "reward_model": {"ground_truth": "007"}, "extra_info": {"scale": 38}}
    (score,) = grade("verl", [episode("<think>a</think>007", **row)], 1, function=f"{rewards}:compute_score", bonus=2)
    assert (score.value, score.parts) == (3.5, {"acc": 1})
    with pytest.raises(rl.UserError, match="reward_model must hold a mapping"):
        Verl(f"{rewards}:compute_score")(episode("7", **row | {"reward_model": "7"}))
    with pytest.raises(rl.UserError, match="needs completions"):
        Verl(f"{rewards}:late")


@needs("reasoning_gym")
@pytest.mark.parametrize("name", ["countdown", "n_queens"])
def test_reasoning_gym_gives_its_own_scores(name):
    import reasoning_gym
    from reasoning_gym.utils import extract_answer

    library, scorer, seen = reasoning_gym.create_dataset(name), gym.score(), set()
    for task in gym.ReasoningGym(name, 0, 3).tasks("eval"):
        answer = task.data["answer"]
        for text in (f"<answer>{answer}</answer>", f"<answer>{answer} or 1</answer>", answer, "<answer>?</answer>"):
            seen.add(value := scorer(reply(task, text)))
            assert value == library.score_answer(extract_answer(text), task.data)
        assert scorer(reply(task, f"<think><answer>{answer}</answer></think>")) < 0.1
    assert 1 in seen and min(seen) < 0.1


@needs("reasoning_gym")
def test_reasoning_gym_splits_share_no_question():
    env = gym.ReasoningGym("chain_sum", 300, 50, max_terms=2, max_digits=1)
    questions = [task.messages[-1]["content"] for split in ("train", "eval") for task in env.tasks(split)]
    assert 100 < len(set(questions)) == len(questions) < 350


@needs("reasoning_gym")
def test_reasoning_gym_tasks_depend_on_the_seed_alone(monkeypatch):
    def tasks(seed, hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        return list(gym.ReasoningGym("ransom_note", 8, 0, seed).tasks("train"))

    assert tasks(0, "1") == tasks(0, "2") != tasks(1, "1")


@needs("reasoning_gym")
def test_a_composite_is_scored_by_each_of_its_data_sets():
    mixed = [{"name": name, "weight": 1, "config": {}} for name in ("chain_sum", "leg_counting")]
    tasks = list(gym.ReasoningGym("composite", 0, 20, datasets=mixed).tasks("eval"))
    assert len({task.data["metadata"]["source_dataset"] for task in tasks}) == 2
    assert {gym.score()(reply(task, f"<answer>{task.data['answer']}</answer>")) for task in tasks} == {1}


@needs("reasoning_gym")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "chainsum"}, "Did you mean chain_sum"),
        ({"dataset": "chain_sum", "max_term": 3}, "Did you mean max_terms"),
        ({"dataset": "chain_sum", "max_terms": 0}, "refuses the options"),
    ],
)
def test_bad_reasoning_gym_options_are_named(options, message):
    with pytest.raises(rl.UserError, match=message):
        list(gym.ReasoningGym(**options).tasks("eval"))


@needs("verifiers")
def test_a_taskset_gives_its_tasks_and_its_own_rewards(taskset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    env = tasksets.Verifiers("echoes", select={"limit": 2}, eval={"start": 7}, task={"scale": 4})
    assert [task.data["answer"] for task in env.tasks("train")] == ["0", "1"]
    task = next(env.tasks("eval"))
    assert task.messages == [{"role": "system", "content": "Obey."}, {"role": "user", "content": "Say 7"}]
    module, scorer = sys.modules["echoes"], tasksets.score()
    theirs = next(iter(module.Echoes(module.Config(start=7, task={"scale": 4}))))
    for text, finish in (("7", "stop"), ("eight", "length"), ("", "stop")):
        score = scorer(reply(task, f"<think>7</think>{text}", finish_reason=finish))
        assert score.value == verifiers_reward(theirs, text, finish)
    assert scorer(reply(task, "7")) == rl.Score(2.625, parts={"messages": 3, "right": 1, "size": 0.25, "whole": 1})


@needs("verifiers")
@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("answer=str(n)", "answer='', image='python'", {}, "needs a container"),
        ('prompt=f"Say {n}", ', "", {}, "simulated user"),
        ('trace.info["size"] = len', "await runtime.read", {}, r"runtime\.read"),
        ("", "", {"select": {}}, "has no end"),
        ("", "", {"strat": 1}, "strat"),
        ("", "", {"task": {"judges": [{"id": "reference"}]}}, "judge with no endpoint"),
    ],
)
def test_a_taskset_that_cannot_run_is_refused(tmp_path, old, new, options, message):
    path = write(tmp_path / "other.py", TASKSET.replace(old, new))
    with pytest.raises(rl.UserError, match=message):
        task = next(tasksets.Verifiers(f"{path}:Echoes", **{"select": {"limit": 1}} | options).tasks("train"))
        tasksets.score()(reply(task, "0"))


@needs("verifiers")
def test_the_libraries_load_late_and_look_up_no_host(taskset):
    script = f"""
import sys
events = []
sys.addaudithook(lambda name, _: name in ("socket.connect", "socket.getaddrinfo") and events.append(name))
import rl, rl_graders.foreign
from rl_envs import gym, tasksets
assert not {{"verifiers", "reasoning_gym", "trl"}} & set(sys.modules)
task = next(tasksets.Verifiers({taskset!r}, select={{"limit": 1}}).tasks("train"))
print(tasksets.score()(rl.Episode.from_text(task, "0")).value, events)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == "2.55 []", result.stderr


@pytest.mark.parametrize(("module", "grader"), [("reasoning_gym", gym.score), ("verifiers", tasksets.score)])
def test_an_absent_library_is_named(monkeypatch, module, grader):
    for name in (module, *(name for name in sys.modules if name.startswith(f"{module}."))):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(rl.UserError, match=r"cannot be imported.*\nInstall"):
        grader()


@needs("reasoning_gym")
@needs("verifiers")
def test_all_four_train_together_on_their_own_libraries_rewards(project, tiny, rewards, taskset):
    import reasoning_gym

    write_rows(project / "trl.jsonl", [{"prompt": f"Go {n}", "kind": ("words", "sums")[n % 2]} for n in range(4)])
    verl_rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{n} + 1?"}],
            "reward_model": {"style": "rule", "ground_truth": str(n + 1)},
            "extra_info": {"scale": 10 + n},
        }
        for n in range(8)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl_rows), project / "verl.parquet")
    envs = {
        "trl": {"use": "dataset", "train": "trl.jsonl"},
        "verl": {"use": "dataset", "train": "verl.parquet"},
        "reasoning_gym": {"use": "reasoning_gym", "dataset": "letter_counting", "system": "", "eval_size": 0},
        "verifiers": {"use": "verifiers", "taskset": "echoes.py:Echoes", "select": {"limit": 8}},
    }
    envs["reasoning_gym"] |= {"train_size": 8, "min_words": 2, "max_words": 3}
    options = {
        "trl": {"function": "rewards.py:letters"},
        "verl": {"function": "rewards.py:compute_score"},
        "reasoning_gym": {"extract": False},
    }
    recipe = {
        "model": str(tiny),
        "run_dir": "run",
        "steps": 3,
        "envs": {k: env | {"graders": {"own": {"use": k, **options.get(k, {})}}} for k, env in envs.items()},
        "algorithm": {"group_size": 8, "groups_per_step": 8},
        "rollout": {"backend": "transformers", "max_new_tokens": 12},
    }
    write(project / "recipe.yaml", json.dumps(recipe))
    runs.train_here()

    kind = rl.load_function(taskset).task_type()

    def own_reward(env, row, call, completion):
        if env == "trl":
            return trl_rewards(rl.load_function(f"{rewards}:letters"), row, [call["text"]], [call["sampled_ids"]])[0]
        if env == "verl":
            arguments = row["data_source"], call["text"], row["reward_model"]["ground_truth"], row["extra_info"]
            return rl.load_function(f"{rewards}:compute_score")(*arguments)["score"]
        if env == "reasoning_gym":
            return reasoning_gym.get_score_answer_fn("letter_counting")(completion.strip(), row)
        task = kind(kind.data_type()(prompt=row["prompt"], answer=row["answer"]))
        return verifiers_reward(task, completion, call["finish_reason"])

    seen = defaultdict(set)
    for record in (record for path in (project / "run/episodes").iterdir() for record in read_lines(path)):
        expected = own_reward(record["env"], record["data"], record["calls"][0], record["completion"])
        assert record["scores"]["own"]["applies"] != math.isnan(expected)
        assert record["reward"] == record["scores"]["own"]["value"]
        assert record["reward"] == pytest.approx(0 if math.isnan(expected) else expected)
        seen[record["env"]].add(record["reward"])
    assert seen.keys() == envs.keys() and all(len(rewards) > 1 for rewards in seen.values()), seen
    assert [row["logprob_gap"] is not None for row in runs.rows(project / "run", "metrics")] == [True] * 3
