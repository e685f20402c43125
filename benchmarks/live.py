"""`rl serve` on Banking77: delayed feedback, then inverted feedback, a flood, and a kill.

python -m benchmarks.live [FOLDER]
"""

import asyncio
import json
import random
import sqlite3
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import closing
from pathlib import Path
from statistics import fmean

import httpx
import openai
import psutil

import rl
from benchmarks.data import write_workloads
from benchmarks.measure import workload
from benchmarks.workloads.rewards import one_topic
from rl.runs.analysis.statistics import paired
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import difference_text
from rl.runs.storage.files import read_lines
from rl.workflows.loading import load_serving

_STEPS, _INVERTED_STEPS, _ROUND, _FLOODS = 24, 24, 16, 20
_DEADLINE_S = 3600


class Users:
    """No request is tried twice, and one that fails ends the benchmark."""

    def __init__(self, run: RunFolder, tasks: list[rl.Task]) -> None:
        self.run, self.keys, url = run, json.loads((run.path / "keys.json").read_text()), run.info()["serve_url"]
        self.chat = openai.AsyncOpenAI(base_url=url, api_key=self.keys["chat"], max_retries=0)
        self.http = httpx.AsyncClient(base_url=url, timeout=600, limits=httpx.Limits(max_connections=None))
        self.acknowledged: dict[str, float] = {}
        self._late: deque[list[tuple[str, float]]] = deque()
        self.requests, self._tasks, self._random = 0, tasks, random.Random(len(run.rows("metrics")))

    def key(self, right: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.keys[right]}"}

    async def ask(self, task: rl.Task, **settings: object) -> tuple[str, float]:
        reply = await self.chat.chat.completions.create(model="policy", messages=task.messages, **settings)
        self.requests += 1
        return reply.id, one_topic(rl.Episode.from_text(task, reply.choices[0].message.content))

    async def accuracy(self, tasks: list[rl.Task]) -> dict[str, float]:
        found = {}
        for start in range(0, len(tasks), 60):
            some = tasks[start : start + 60]
            replies = await asyncio.gather(*(self.ask(task, store=False, temperature=0) for task in some))
            found |= {task.id: reward for task, (_, reward) in zip(some, replies, strict=True)}
        return found

    async def teach(self, steps: int, inverted: bool = False) -> None:
        """Feedback comes two rounds late. Users slow down while a batch is waiting, but never stop."""
        until, deadline, late = len(self.run.rows("metrics")) + steps, time.monotonic() + _DEADLINE_S, self._late
        while len(self.run.rows("metrics")) < until:
            if time.monotonic() > deadline:
                sys.exit("The server has stopped learning.")
            status = (await self.http.get("/admin/status", headers=self.key("admin"))).json()
            if status["replies"].get("waiting", 0) >= 2 * _ROUND:
                await asyncio.gather(self.ask(self._random.choice(self._tasks), store=False), asyncio.sleep(4))
                continue
            late.append(await asyncio.gather(*map(self.ask, self._random.sample(self._tasks, _ROUND))))
            for name, reward in late.popleft() if len(late) > 2 else ():
                body = {"id": name, "reward": 1 - reward if inverted else reward}
                (await self.http.post("/feedback", json=body, headers=self.key("feedback"))).raise_for_status()
                self.acknowledged[name] = body["reward"]

    async def flood(self, size: int, count: int) -> Counter[int]:
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "user": "x" * size})
        posts = (self.http.post("/chat/completions", content=body, headers=self.key("chat")) for _ in range(count))
        return Counter(response.status_code for response in await asyncio.gather(*posts))


async def _start(run: RunFolder) -> psutil.Popen:
    command = [sys.executable, "-m", "rl", "serve", workload("live"), f"run_dir={run.path}", "--port", "0"]
    server, deadline = psutil.Popen(command), time.monotonic() + _DEADLINE_S
    while server.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(1)
        try:
            if httpx.get(run.info().get("serve_url", "").removesuffix("/v1") + "/health").is_success:
                return server
        except httpx.TransportError:
            continue
    server.kill()
    sys.exit("The server did not start.")


def _decisions(run: RunFolder, after: int) -> Counter[str]:
    return Counter(e["kind"] for e in run.rows("events") if e["step"] > after and e["kind"] != "start")


async def _measure(run: RunFolder) -> None:
    env = load_serving(workload("live")).envs["task"].plugin.build()
    began, server = time.monotonic(), await _start(run)
    try:
        users = Users(run, list(env.tasks("train")))
        while not run.rows("evals") and server.poll() is None:
            await asyncio.sleep(1)
        gate = {episode["task"] for episode in read_lines(run.episodes_path(0, "eval_episodes"))}
        unseen = [task for task in env.tasks("eval") if task.id not in gate]
        before = await users.accuracy(unseen)
        await users.teach(_STEPS + 1)
        after, steps = await users.accuracy(unseen), len(run.rows("metrics"))
        print(
            f"RESULT {fmean(before.values()):.3f} to {fmean(after.values()):.3f} on {len(unseen)} messages outside the "
            f"gate, {difference_text(paired(after, before).to_json())}. {steps} steps, {len(users.acknowledged)} "
            f"rewards and {time.monotonic() - began:.0f} s. {_decisions(run, 0)}; {users.requests} requests."
        )
        while "discarded" not in _decisions(run, steps) and len(run.rows("metrics")) < steps + _INVERTED_STEPS:
            await users.teach(1, inverted=True)
        print(f"RESULT Inverted: {fmean((await users.accuracy(unseen)).values()):.3f}, {_decisions(run, steps)}")
        for _ in range(_FLOODS):
            statuses = await users.flood(2 << 20, 50) + await users.flood(500_000, 300)
            print(f"RESULT Flood: {dict(statuses)}, {server.memory_info().rss / 1e6:.0f} MB in the server's process")
        await users.teach(1)
        server.kill()
        server.wait(60)
        server, acknowledged = await _start(run), users.acknowledged
        await Users(run, list(env.tasks("train"))).teach(1)
        with closing(sqlite3.connect(run.path / "traffic.db")) as database:
            stored = dict(database.execute("SELECT id, reward FROM replies"))
        folders = (run.path, *run.path.glob("discarded/*"))
        trained = Counter(line["task"] for folder in folders for line in read_lines(folder / "ledger.jsonl"))
        print(
            f"RESULT After the kill, {len(acknowledged.items() & stored.items())} of {len(acknowledged)} rewards are "
            f"there, and no reply trained more than {max(trained.values())} time."
        )
    finally:
        server.terminate()
        try:
            server.wait(300)
        except psutil.TimeoutExpired:
            server.kill()


def main() -> None:
    write_workloads()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_measure(RunFolder(Path([*sys.argv[1:], f"{scratch}/run"][0]))))


if __name__ == "__main__":
    main()
