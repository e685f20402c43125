"""An operator's day: a job on a cluster of two nodes, watched by a real Prometheus, stopped and resumed."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl.cli import main
from tests.integration.workflows.test_launch import lint
from tests.support.helpers import rl_command, write
from tests.support.monitoring import MONITORING, dashboard_queries, documented_page, needs_prometheus, prometheus
from tests.support.runs import BIN, Started, assert_accounted, events, ray_head, ray_node, rows, wait_for

KEY = "a-key-for-the-judge-0123"
OVERRIDES = [
    "rollout.resources.sampling=1",
    "learner.resources.training=1",
    "algorithm.kl=0.001",
    "envs.toy.graders.keyed=keyed.py:keyed",
    "job={secrets: JUDGE, files: words.txt}",
    "metrics={tensorboard: true, wandb: true}",
    "guard.collapse=warn",
]


def assert_monitored(query, run):
    queries = dashboard_queries(serving=False)
    wait_for(lambda: query("deriv(rl_step[1m]) > 0") and query("rl_kl_nats"))
    assert len(queries) > 30 and [text for text in queries if not query(text)] == []
    assert {series["metric"]["run"] for series in query("rl_step")} == {"run"}
    for name in set(re.findall(r"rl_[a-z_]+", (MONITORING / "alerts.yml").read_text())):
        assert query(name) or name.startswith("rl_serve"), name
    lint("promtool", "check", "metrics", input=documented_page(run))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@needs_prometheus
def test_a_job_on_two_nodes_is_watched_stopped_and_resumed_beside_another(project, tmp_path_factory):
    write(project / ".gitignore", "*.jsonl\n")
    write(project / "words.txt", "0")
    write(project / "helper.py", "from pathlib import Path\nZERO = float(Path('words.txt').read_text())")
    write(
        project / "keyed.py",
        f"""
        import os
        from helper import ZERO

        def keyed(episode):
            print(os.environ["JUDGE"])
            return ZERO if len(os.environ["JUDGE"]) == {len(KEY)} else None
        """,
    )
    with (
        ray_head("--num-cpus=1", '--resources={"training": 2}', WANDB_MODE="offline") as env,
        ray_node(env, {"sampling": 2}),
        prometheus(tmp_path_factory.mktemp("prometheus"), runs := Path(env["HOME"]) / "inflight") as query,
    ):
        run, submit = runs / "run", [BIN / "rl", "submit", "recipe.yaml", *OVERRIDES]
        env |= {"JUDGE": KEY}
        refused = rl_command(*submit[1:], "job.files=null", cwd=project, env=env)
        assert refused.returncode == 2 and "words.txt" in refused.stderr and "job.files" in refused.stderr
        with Started([*submit, "steps=9999"], project, env) as following:
            following.until(lambda: len(rows(run, "metrics")) >= 10)
            actors = {event["actor"]: psutil.Process(event["pid"]) for event in events(run, "start")}
            assert actors["engine-0"].ppid() != actors["learner-0"].ppid()
            processes = [p for actor in actors.values() for p in (actor, *actor.children(recursive=True))]
            assert_monitored(query, run)
            assert main(["report", str(run)]) == 0 and '"status":"running"' in (run / "report.html").read_text()
            stop = [BIN / "ray", "job", "stop", re.search(r"Submitted (\S+)\.", following.output)[1]]
            subprocess.run(stop, env=env, capture_output=True, timeout=200, check=True)
            assert following.process.wait(120) == 1 and "was stopped" in following.output, following.output
        wait_for(lambda: not any(map(is_alive, processes)), timeout_s=60)
        steps, rewards = len(rows(run, "metrics")), [row["reward"] for row in rows(run, "metrics")]
        assert f"Run folder: {run}" in following.output and f"Step {steps} is saved" in following.output
        assert fmean(rewards[-3:]) > fmean(rewards[:3]) and not list(runs.glob(".targets/*"))
        assert "<secret>" in (run / "logs/grader-0.log").read_text() and KEY not in following.output

        (project / ".gitignore").unlink()
        runtime = json.dumps({"env_vars": {"JUDGE": KEY}})
        plain = [BIN / "ray", "job", "submit", "--working-dir=.", f"--runtime-env-json={runtime}", "--", "rl", "train"]
        with (
            Started([*plain, "recipe.yaml", *OVERRIDES, f"steps={steps + 3}"], project, env) as resumed,
            Started([*submit, "--no-check", "steps=2", "run_dir=other", "metrics=null"], project, env) as other,
        ):
            assert resumed.process.wait(300) == 0 and f"Resuming from step {steps}" in resumed.output, resumed.output
            assert other.process.wait(300) == 0 and len(rows(runs / "other", "metrics")) == 2, other.output
        assert query(f'max_over_time(rl_step{{run="run"}}[10m]) == {steps + 3}')
        failed = rl_command(*submit[1:], "--no-check", "stepz=1", cwd=project, env=env)
        assert failed.returncode == 2 and "Did you mean steps?" in failed.stdout

        assert_accounted(run, steps + 3)
        kinds = {span[0] for line in rows(run, "timeline") for span in line["spans"]}
        assert kinds >= {"sampling", "grading", "training", "transfer", "loading", "evaluating", "saving"}
        board = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/reward")
        assert [point.value for point in board] == pytest.approx([row["reward"] for row in rows(run, "metrics")])
        logged = b"".join(path.read_bytes() for path in run.glob("wandb/offline-*/*.wandb"))
        assert b"eval/toy/score" in logged and b"train/envs/toy/reward" in logged and KEY.encode() not in logged
