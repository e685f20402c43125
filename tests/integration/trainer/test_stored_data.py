"""What a run stores is valid JSON, holds its data unchanged, and holds no secret."""

import gzip
import json

import pytest

import rl
from rl.core import secrets
from tests.support import models

KEY = "sk-9f8a7b6c5d4e3f2a1b0c"
NOT_SECRETS = {"PARTITION_KEY": "customer_support", "SHARD_KEY": "202612260001", "EOS_TOKEN": "<|end_of_text|>"}


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})


def texts_of(run):
    files = (path for path in run.path.rglob("*") if path.suffix in (".gz", ".jsonl", ".json", ".yaml", ".log"))
    return {path: (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode() for path in files}


def assert_strict_json(run):
    for path, text in texts_of(run).items():
        if ".json" in path.name:
            for document in text.splitlines() if ".jsonl" in path.name else [text]:
                json.loads(document, parse_constant=lambda constant, path=path: pytest.fail(f"{constant} in {path}"))


class Support(rl.Env):
    def __init__(self, topic: str):
        self.topic = topic

    def tasks(self, split):
        data = {"topic": self.topic, "shard": 202612260001}
        return [
            rl.Task(f"{self.topic}-{n}", f"{self.topic} 202612260001 {n}?", data) for n in range(4) if split == "train"
        ]

    async def run(self, task, policy):
        reply = await policy.chat(task.messages)
        await policy.chat([*task.messages, reply.message, {"role": "user", "content": f"Error 401 for {KEY}"}])
        return {"topic": self.topic, "shard": 202612260001, "debug": [{"key": KEY, "ratio": float("nan")}]}


def leaky(episode):
    return rl.Score(1.0, error=f"the key {KEY} is about to expire", parts={KEY: 1.0})


@pytest.mark.parametrize("name", ["JUDGE_API_KEY", "JUDGE_KEY"])
def test_a_key_stays_out_of_the_files_and_words_that_variables_also_hold_stay_in(project, monkeypatch, name):
    for variable, value in (NOT_SECRETS | {name: KEY}).items():
        monkeypatch.setenv(variable, value)
    env = {"use": Support, "topic": "customer_support", "dedupe": "none", "graders": {"digits": leaky}}
    stage = "stages.sample={use: rejection_sampling, samples: 2, tasks_per_step: 2}"
    run = rl.train("recipe.yaml", "runtime=local", {"envs.toy": env}, stage, "rollout.stop=[a, e, i, o, s, t, u]")

    assert_strict_json(run)
    assert [path for path, text in texts_of(run).items() if KEY in text] == []
    assert run.recipe["envs"]["toy"]["topic"] == "customer_support"
    assert "customer_support 202612260001" in (run.path / "data/sft.jsonl").read_text()
    episode = next(run.episodes())
    assert episode["task"].startswith("customer_support-") and episode["data"]["shard"] == 202612260001
    debug = [{"key": "<secret>", "ratio": None}]
    assert episode["info"] == {"topic": "customer_support", "shard": 202612260001, "debug": debug}
    # The stored text is what the model was given, so the tokens do not spell the key either.
    assert "Error 401 for <secret>" in models.tokenizer().decode(episode["calls"][1]["context_ids"])


def test_a_password_that_is_also_a_word_of_the_task_leaves_the_task_alone(project, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "customer_support")
    env = {"use": Support("customer_support"), "dedupe": "none"}
    episode = next(rl.train("recipe.yaml", "runtime=local", "steps=1", {"envs.toy": env}).episodes())
    assert episode["calls"][0]["messages"][0]["content"].startswith("customer_support 2026")
    assert episode["info"]["topic"] == episode["data"]["topic"] == "customer_support"


def test_a_suspect_is_still_hidden_in_errors_and_logs(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "open-sesame-please")
    secrets.hide()
    assert secrets.scrub("refused open-sesame-please") == "refused <secret>"
    assert secrets.scrub_data({"said": ["open-sesame-please"]}) == {"said": ["open-sesame-please"]}


def test_a_games_secret_word_reaches_the_policy_and_a_key_in_a_tasks_data_reaches_no_file(project, monkeypatch):
    class Guarding(rl.Env):
        def __init__(self, secret: str, credential: str):
            self.secret, self.credential = secret, credential

        def tasks(self, split):
            return [rl.Task(n, f"Game {n}", {"login": self.credential}) for n in range(4) if split == "train"]

        async def run(self, task, policy):
            await policy.chat([{"role": "user", "content": f"Guard: {self.secret}"}])
            return {"word": self.secret}

    monkeypatch.setenv("SEARCH_TOKEN", key := "/kqzvhwpxnrtmbdlgyfcs")
    env = {"use": Guarding, "secret": "the golden goose", "credential": "${oc.env:SEARCH_TOKEN}"}
    run = rl.train("recipe.yaml", "runtime=local", "steps=1", {"envs.toy": env})
    episode = next(run.episodes())
    assert (
        episode["calls"][0]["messages"][0]["content"]
        == "Guard: the golden goose"
        == f"Guard: {episode['info']['word']}"
    )
    assert [path for path, text in texts_of(run).items() if key in text] == []
