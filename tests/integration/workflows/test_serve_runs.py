"""`rl serve` on a tiny model, as clients and an operator see it."""

import json
import shutil
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from rl.cli import main
from rl.workflows.evaluation import _model
from tests.support.helpers import write
from tests.support.monitoring import dashboard_queries, documented_page, prometheus
from tests.support.runs import BIN, Started, events, free_port, rows, strike, wait_for


class Client:
    def __init__(self, server, run, port):
        self.server, self.run, self.url = server, run, f"http://127.0.0.1:{port}/v1"
        self.keys, self._http = json.loads((run / "keys.json").read_text()), httpx.Client(timeout=200)
        self.openai = openai.OpenAI(base_url=self.url, api_key=self.keys["chat"], max_retries=0)
        self.acknowledged, self.served = {}, set()

    def send(self, right, path, body=None):
        headers = {"Authorization": f"Bearer {self.keys.get(right, right)}"}
        return self._http.request("GET" if body is None else "POST", self.url + path, json=body, headers=headers)

    def ask(self, text="What is 5?", **settings):
        reply = self.openai.chat.completions.create(model="x", messages=[{"role": "user", "content": text}], **settings)
        self.served.add(int(reply.system_fingerprint.removeprefix("step-")))
        return reply

    def teach(self, sign, count=32):
        with ThreadPoolExecutor(16) as pool:
            for reply in list(pool.map(self.ask, (f"What is {n % 20}?" for n in range(count)))):
                text = reply.choices[0].message.content
                reward = sign * sum(map(str.isdigit, text)) / max(1, len(text))
                self.send("feedback", "/feedback", {"id": reply.id, "reward": reward}).raise_for_status()
                self.acknowledged[reply.id] = reward

    @contextmanager
    def under_load(self):
        """Any request that fails meanwhile fails the test."""
        done = threading.Event()

        def pester():
            while not done.is_set():
                self.ask(store=False)

        with ThreadPoolExecutor(1) as pool:
            pestering = pool.submit(pester)
            try:
                yield
            finally:
                done.set()
            pestering.result(200)

    def stored(self, columns):
        with closing(sqlite3.connect(self.run / "traffic.db")) as database:
            return database.execute(f"SELECT {columns} FROM replies").fetchall()


@contextmanager
def serving(project, *overrides, runtime="local"):
    settings = (
        "eval={every: 2, samples: 8}",
        "learner.lr=1e-3",
        f"runtime={runtime}",
        "serve={max_request_bytes: 9999, requests_per_minute: 1e6}",
    )
    port = free_port()
    with Started([BIN / "rl", "serve", "recipe.yaml", *settings, *overrides, "--port", port], project) as server:
        server.until(lambda: "Serving step" in server.output)
        yield Client(server, project / "run", port)


def assert_refusals(client):
    reply, question = client.ask(temperature=0), {"messages": [{"role": "user", "content": "Hi"}]}
    (call,) = [json.loads(call) for name, call in client.stored("id, call") if name == reply.id]
    assert len(call["sampled_ids"]) == len(call["logprobs"]) == len(call["versions"]) and max(call["logprobs"]) < -0.1
    private = [client.ask("Private matter", store=False, temperature=0) for _ in range(2)]
    assert private[0].choices == private[1].choices and "Private" not in str(client.stored("call"))
    for right, path, body, status in [
        ("wrong", "/chat/completions", question, 401),
        ("feedback", "/chat/completions", question, 403),
        ("chat", "/feedback", {"id": reply.id, "reward": 1}, 403),
        ("feedback", "/admin/rollback", {}, 403),
        ("admin", "/admin/rollback", {}, 409),
        ("chat", "/chat/completions", question | {"user": "x" * 9999}, 413),
        ("chat", "/chat/completions", question | {"store": False, "top_p": 1e-50}, 200),
        ("feedback", "/feedback", {"id": private[0].id, "reward": 1}, 404),
        ("feedback", "/feedback", {"id": reply.id, "reward": "good"}, 400),
        ("feedback", "/feedback", {"id": reply.id, "reward": 0}, 200),
        ("feedback", "/feedback", {"id": reply.id, "reward": 0}, 200),
        ("feedback", "/feedback", {"id": reply.id, "reward": 1}, 409),
    ]:
        assert client.send(right, path, body).status_code == status, (right, path)


def assert_every_api_is_served(client):
    with client.openai.responses.stream(model="x", instructions="Old.", input="One") as events:
        first = list(events)[-1].response
    second = client.openai.responses.create(model="x", input="Two", previous_response_id=first.id)
    with anthropic.Anthropic(base_url=client.url.removesuffix("/v1"), api_key=client.keys["chat"]) as other:
        asked = {"model": "x", "messages": [{"role": "user", "content": "Three"}]}
        answer_format = {"format": {"type": "json_schema", "schema": {"enum": [1, 2]}}}
        with other.messages.stream(max_tokens=8, output_config=answer_format, **asked) as events:
            third = events.get_final_message()
        assert other.messages.count_tokens(**asked).input_tokens == third.usage.input_tokens
    calls = {name: json.loads(call) for name, call in client.stored("id, call")}
    assert [message["content"] for message in calls[second.id]["messages"]] == ["One", first.output_text, "Two"]
    assert third.content[0].text in ("1", "2") and calls[third.id]["kept"]["sizes"][0] == 2
    for reply in (first, second, third):
        assert len(calls[reply.id]["sampled_ids"]) == reply.usage.output_tokens
        client.send("feedback", "/feedback", {"id": reply.id, "reward": 0}).raise_for_status()


def assert_replies_outlast_the_store(client):
    stored, refuse = client.ask().id, "BEGIN SELECT RAISE(ABORT, 'no room'); END"
    with closing(sqlite3.connect(client.run / "traffic.db")) as database:
        database.execute(f"CREATE TRIGGER a BEFORE INSERT ON replies {refuse}")
        database.execute(f"CREATE TRIGGER b BEFORE UPDATE OF reward ON replies {refuse}")
        unstored = client.ask().id
        assert client.send("feedback", "/feedback", {"id": stored, "reward": 0}).status_code == 503
        database.executescript("DROP TRIGGER a; DROP TRIGGER b")
    assert client.send("feedback", "/feedback", {"id": stored, "reward": 0}).json()["repeated"] is False
    assert client.send("feedback", f"/feedback/{unstored}").status_code == 404


def assert_monitored(run):
    assert "rl_serve_unstored_replies_total 1.0" in documented_page(run)
    if shutil.which("prometheus"):
        with prometheus(run.parent / "prometheus", run.parent) as query:
            queries = dashboard_queries(serving=True)
            assert len(queries) > 5
            wait_for(lambda: all(map(query, queries)), timeout_s=60)


def test_it_learns_promotes_rolls_back_and_loses_no_feedback_in_a_kill(project):
    run = project / "run"
    with serving(project) as client:
        assert_refusals(client)
        assert_every_api_is_served(client)
        assert_replies_outlast_the_store(client)
        held_out = client.ask("Guess 50").id
        client.send("feedback", "/feedback", {"id": held_out, "reward": 1})
        with client.under_load():
            client.server.until(lambda: client.teach(1) or len(events(run, "promoted")) >= 2)
            client.server.until(lambda: client.teach(-1) or events(run, "discarded"))
            assert main(["rollback", str(run)]) == 0
            promoted = [0, *(event["served"] for event in events(run, "promoted"))]
            assert client.ask().system_fingerprint == f"step-{promoted[-2]}"
            assert _model("run", SimpleNamespace(url=None)).name == f"run@{promoted[-2]}"
            assert set(promoted[:2]) <= client.served <= set(promoted)
            scores = {row["step"]: row["score"] for row in rows(run, "evals")}
            assert [scores[step] for step in promoted] == sorted(scores[step] for step in promoted)
        assert client.send("feedback", f"/feedback/{held_out}").json()["state"] == "left_out"
        assert_monitored(run)
        steps = len(rows(run, "metrics"))
        client.server.until(lambda: client.teach(0.5) or len(rows(run, "metrics")) > steps)
        client.teach(1, 8)
        client.server.process.kill()
    acknowledged, served = client.acknowledged, json.loads((run / "served.json").read_text())["step"]
    assert not events(run, "weight_mismatch") and rows(run, "metrics")[0]["logprob_gap"] < 1e-3
    with serving(project, "serve.requests_per_minute=200") as client:
        assert f"Serving step {served} " in client.server.output
        assert dict(client.stored("id, reward")).items() >= acknowledged.items()
        steps = len(rows(run, "metrics"))
        client.teach(1, 40)
        client.server.until(lambda: len(rows(run, "metrics")) > steps)
        assert 429 in {client.send("chat", "/models").status_code for _ in range(300)}
        client.server.process.terminate()
        assert client.server.process.wait(120) == 0 and not client.server.processes(), client.server.output
    trained = [line["task"] for line in rows(run, "ledger")]
    assert len(trained) == len(set(trained)) > 100
    states = dict(client.stored("id, state"))
    assert {name for name in states if states[name] == "trained"} <= set(trained) and "undone" not in states.values()
    assert main(["report", str(run)]) == 0 and main(["train", "recipe.yaml"]) == 2


@pytest.mark.long
def test_graders_score_traffic_and_users_outlast_faults(project):
    run = project / "run"
    write(project / "live.py", "def matches(episode):\n    return episode.completion.count(episode.task.data['digit'])")
    graded = (
        "serve={feedback_wait_s: 0, graders: {own: 'live.py:matches'}}",
        "learner.lora={rank: 4}",
        "learner.lr=1e-2",
    )
    with serving(project, *graded, "supervision.max_restarts=1", runtime="ray") as client:
        unsuitable, steering = client.ask().id, client.ask(metadata={"digit": ""}).id
        with pytest.raises(openai.AuthenticationError, match="X-Feedback-Key"):
            client.ask(extra_headers={"X-Feedback-Key": client.keys["chat"]})
        vouched = {"metadata": {"digit": "1"}, "extra_headers": {"X-Feedback-Key": client.keys["feedback"]}}
        client.server.until(lambda: client.ask(**vouched) and events(run, "promoted"))
        assert "digit" in client.send("feedback", f"/feedback/{unsuitable}").json()["reason"]
        assert "serve.trust_metadata" in client.send("feedback", f"/feedback/{steering}").json()["reason"]
        assert (
            rows(run, "metrics")[0]["feedback"] is None and "own" in rows(run, "metrics")[0]["envs"]["live"]["graders"]
        )
        with client.under_load():
            strike(run, "server-0")
            strike(run, "grader-0")
            client.server.until(lambda: [event["actor"] for event in events(run, "start")].count("grader-0") == 2)
            strike(run, "grader-0")
            client.server.until(lambda: events(run, "learning_stopped"))
        assert client.ask().choices and "grader-0" in client.send("admin", "/admin/status").json()["learning_error"]
        client.server.process.send_signal(signal.SIGINT)
        assert client.server.process.wait(120) == 1 and not events(run, "weight_mismatch")


@pytest.mark.long
def test_a_kill_loses_no_training_and_a_recipe_may_trust_all_metadata(project):
    write(project / "live.py", "def given(episode):\n    return episode.task.data['score']")
    settings = "serve={feedback_wait_s: 0, batch_size: 4, trust_metadata: true, graders: {own: 'live.py:given'}}"
    with serving(project, settings, "eval.every=50", "checkpoint.every=50") as client:
        names = [client.ask(metadata={"score": number}).id for number in range(4)]
        client.server.until(lambda: dict(client.stored("id, state")) == dict.fromkeys(names, "trained"))
        client.server.process.kill()
    with serving(project, settings, "eval.every=50", "checkpoint.every=50") as client:
        client.server.until(lambda: "can train again" in client.server.output and rows(client.run, "metrics"))
    assert sorted(line["task"] for line in rows(client.run, "ledger")) == sorted(names)
    assert rows(client.run, "metrics")[0]["reward"] == 1.5
