"""Runs in a bucket, against a real S3 server."""

import json
import os
import shutil
import threading
import time
from contextlib import ExitStack, closing

import httpx
import pytest

import rl
from rl.cli import main
from rl.core.buckets import BucketError, Url, patiently
from rl.core.errors import RunError, UserError
from rl.core.transfers import delete_object, fetch_model, list_files, read_object, staged, upload, write_object
from rl.runs.folder import RunFolder, Versions
from rl.runs.storage import bucket_lease, bucket_mirror
from rl.runs.storage.bucket_lease import LeaseLost
from rl.runs.storage.opening import open_run, run_to_write, working_folder
from tests.support import helpers, s3
from tests.support.pages import served
from tests.support.runs import (
    BIN,
    Started,
    assert_accounted,
    free_port,
    ray_head,
    start_training,
    strike,
    train,
    train_here,
    wait_for,
)

pytestmark = s3.needs_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def relay(server, monkeypatch, tmp_path):
    with closing(s3.Relay(server)) as relay:
        for name, value in s3.variables(relay.port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RL_CACHE", str(tmp_path / "cache"))
        for name, seconds in (("RENEW_S", 0.2), ("EXPIRES_S", 2.0), ("SETTLE_S", 0.0)):
            monkeypatch.setattr(bucket_lease, name, seconds)
        yield relay


@pytest.fixture
def url(relay, tmp_path):
    return f"s3://{s3.BUCKET}/{tmp_path.name}"


def stored(url, folder=""):
    return sorted(list_files(Url.parse(url) / folder))


def writing(url, patience_s=30, warn=pytest.fail):
    return run_to_write(url, patience_s, warn)


def take_step(run, step):
    run.update_info(status="running")
    run.write_episodes(step, [{"calls": [], "task": step}])
    run.append("metrics", [{"step": step}])


def begin_saving(run, step):
    partial = run.checkpoints.begin(step)
    write_object(Url.parse(partial.learner) / "weights.safetensors", b"step %d" % step)
    (partial.path / "groups.bin").write_text(f"groups of {step}")
    return partial


def save(run, step, keep=2):
    take_step(run, step)
    run.checkpoints.commit(begin_saving(run, step), {"step": step}, keep)


def steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints.all()]


def test_a_manifest_follows_its_files_and_the_logs_and_comes_before_any_pruning(url, relay):
    with writing(url) as run:
        save(run, 1, keep=1)
        relay.requests.clear()
        save(run, 2, keep=1)
    order = list(dict.fromkeys(r.replace(url.removeprefix("s3:/") + "/", "") for r in relay.requests))
    committed = order.index("PUT checkpoints/step-000002/manifest.json")
    before = ("metrics.jsonl", "episodes/step-000002.jsonl.gz", "checkpoints/step-000002/groups.bin")
    assert {f"PUT {name}" for name in before} <= set(order[:committed])
    deletions = [request for request in order if request.startswith("DELETE") or "?delete" in request]
    assert deletions[0] == "DELETE checkpoints/step-000001/manifest.json" and order.index(deletions[0]) > committed
    assert steps(open_run(url)) == [2] and ".lease" not in stored(url)


def test_a_resume_removes_cut_uploads_rewinds_the_bucket_and_ignores_a_stale_copy(url, relay):
    with writing(url) as run:
        save(run, 1)
        take_step(run, 2)
        for step in (1, 2):
            run.write_episodes(step, [], "token_metrics")
        begin_saving(run, 2)
        with staged(run.begin_model(run.model), 1) as folder:
            for name in ("config.json", "model.safetensors"):
                (folder / name).write_text("{}")
    assert steps(open_run(url)) == [1] and not open_run(url).model.exists()
    with pytest.raises(UserError, match="no whole model"):
        fetch_model(f"{url}/model", weights=True)

    helpers.write(working_folder(url) / "metrics.jsonl", '{"step": 77}\n')
    relay.requests.clear()
    with writing(url) as run:
        checkpoint = run.checkpoints.latest(pytest.fail)
        assert checkpoint.state() == {"step": 1} and (checkpoint.path / "groups.bin").read_text() == "groups of 1"
        run.rewind(1)
    assert not [r for r in relay.requests if r.startswith("GET") and r.endswith(("000001.jsonl.gz", ".safetensors"))]
    assert not [name for name in stored(url) if name.startswith(("model/", "checkpoints/step-000002"))]
    assert rl.load_run(url).metrics == [{"step": 1}] and stored(url, "episodes") == ["step-000001.jsonl.gz"]
    assert open_run(url).episode_step_numbers("token_metrics") == [1]
    undone = ["episodes/step-000002.jsonl.gz", "metrics.jsonl", "token_metrics/step-000002.jsonl.gz"]
    assert stored(url, "discarded/001") == undone


def test_the_samples_of_a_copied_run_are_kept_and_those_of_a_cut_upload_are_not(url):
    place = Url.parse(url)
    write_object(place / "run.json", b"{}")
    write_object(place / "stages/copied/data/train.jsonl", b"rows")
    with writing(url) as run:
        assert (run.fetch(run.path / "stages/copied/data") / "train.jsonl").read_text() == "rows"
        lease = read_object(place / ".lease")
    write_object(place / "stages/cut/data/train.jsonl", b"half")
    write_object(place / ".lease", lease)
    with writing(url, warn=print):
        assert [name for name in stored(url, "stages") if name.endswith(".jsonl")] == ["copied/data/train.jsonl"]


def test_an_extended_run_stops_saying_finished_before_its_logs_grow(url, relay):
    with writing(url) as run:
        save(run, 1)
        run.finish()
    with writing(url) as run:
        relay.requests.clear()
        take_step(run, 2)
    written = [request.rpartition("/")[2] for request in relay.requests if request.startswith("PUT")]
    assert written.index("run.json") < written.index("metrics.jsonl")


def test_a_rewind_removes_a_later_checkpoint_that_the_driver_did_not_know_to_be_whole(url):
    with writing(url) as run:
        save(run, 1)
        save(run, 2)
        del run._copy.stored["checkpoints/step-000002/manifest.json"]  # As if the store's answer had been lost.
        run.rewind(run.checkpoints.latest(pytest.fail).step)
    assert steps(open_run(url)) == [1]


def test_saved_groups_that_changed_in_the_bucket_are_refused(url):
    with writing(url) as run:
        save(run, 1)
    write_object(Url.parse(url) / "checkpoints/step-000001/groups.bin", b"groups of 7")
    with pytest.raises(RunError, match=r"groups\.bin fails its checksum"):
        open_run(url).checkpoints.latest(pytest.fail).state()


def test_a_fault_of_the_local_disk_is_not_waited_for_as_an_outage(url, tmp_path):
    with pytest.raises(IsADirectoryError):
        patiently(url, lambda: upload(tmp_path, Url.parse(url) / "folder"), patience_s=3)


def test_a_damaged_checkpoint_falls_back_and_a_rollback_reaches_the_bucket(url):
    with writing(url) as run:
        for step in (1, 2, 3):
            save(run, step, keep=3)
        run.checkpoints.remove(run.checkpoints.all()[0])
        assert steps(open_run(url)) == [2, 1]
        write_object(Url.parse(url) / "checkpoints/step-000002/learner/weights.safetensors", b"cut")
        warnings = []
        assert run.checkpoints.latest(warnings.append).step == 1 and "wrong size" in warnings[0]
    assert steps(open_run(url)) == [1] and stored(url, "checkpoints/damaged-step-000002")


@pytest.mark.long
def test_an_outage_is_waited_for_and_a_longer_one_keeps_the_last_checkpoint_and_skips_versions(url, relay):
    warnings = []
    with pytest.raises(BucketError, match="cannot be reached"), ExitStack() as cleanup:
        run = cleanup.enter_context(writing(url, 30, warnings.append))
        take_step(run, 1)
        versions, partial = Versions(run), begin_saving(run, 1)
        versions.new(0)
        relay.is_down = True
        threading.Thread(target=lambda: (wait_for(lambda: warnings), setattr(relay, "is_down", False))).start()
        run.checkpoints.commit(partial, {}, 1)
        assert "reached again" in warnings[-1]

        partial = begin_saving(run, 2)
        relay.is_down, run._copy.patience_s = True, 0
        unsent = versions.new(2)
        run.checkpoints.commit(partial, {}, 1)
    relay.is_down = False
    with writing(url, warn=warnings.append) as run:
        assert run.checkpoints.latest(pytest.fail).step == 1 and Versions(run).new(1) > unsent


def test_a_second_run_is_refused_and_one_that_was_taken_over_writes_no_more(url, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket_mirror, "ROUND_S", 0.1)
    with pytest.raises(LeaseLost), writing(url, warn=print) as run:
        save(run, 1)
        with pytest.raises(UserError, match="another run on this machine"), writing(url):
            pass
        monkeypatch.setenv("RL_CACHE", str(tmp_path / "elsewhere"))
        with pytest.raises(UserError, match=rf"another run \(process {os.getpid()} "), writing(url, warn=print):
            pass
        run._copy._lease.stop_renewing()  # As if its machine had been paused.
        # Padded like a real one, or a reader that had asked for the old size would get a mixture of the two.
        write_object(Url.parse(url) / ".lease", json.dumps({"token": "newer"}).ljust(bucket_lease._BYTES).encode())
        save(run, 2)
    assert steps(open_run(url)) == [1] and b"newer" in read_object(Url.parse(url) / ".lease")


def test_a_reader_follows_the_run_and_fetches_only_what_it_asks_for(url, relay):
    with writing(url) as run:
        save(run, 1)
        reader = rl.load_run(url)
        assert reader.metrics == [{"step": 1}] and reader.status == "running"
        save(run, 2)
        run.update_info(status="stopped")
    assert len(reader.metrics) == 2 and reader.status == "stopped"
    assert open_run(url).episode_step_numbers("episodes") == [1, 2]
    assert [episode["task"] for episode in reader.episodes(2)] == [2]
    fetched = {str(path.relative_to(reader.path)) for path in reader.path.rglob("*.*")}
    assert fetched == {"run.json", "metrics.jsonl", "episodes/step-000002.jsonl.gz"}
    delete_object(Url.parse(url) / "episodes/step-000002.jsonl.gz")
    assert [episode["task"] for episode in reader.episodes()] == [1]


def test_a_model_that_the_driver_writes_is_replaced_whole_and_one_that_it_adds_to_is_kept(url):
    with writing(url) as run:
        run.update_info(status="running")
        for name in ("config.json", "first.safetensors"):
            helpers.write(run.model / name, "{}")
    with writing(url) as run:
        helpers.write(run.model / "README.md", "A card")
    assert stored(url, "model") == ["README.md", "config.json", "first.safetensors"]
    assert sorted(os.listdir(fetch_model(f"{url}/model", weights=False))) == ["README.md", "config.json"]
    with writing(url) as run:
        (run.fetch(run.model) / "first.safetensors").rename(run.model / "second.safetensors")
    assert sorted(os.listdir(fetch_model(f"{url}/model", weights=True))) == stored(url, "model")
    assert stored(url, "model") == ["README.md", "config.json", "second.safetensors"]


def test_wrong_settings_are_refused_at_once_and_without_credentials(url, project, monkeypatch, capsys):
    def refusal(*command):
        assert main(command) == 2
        said = capsys.readouterr()
        assert not any(secret in said.out + said.err for secret in (s3.SECRET_KEY, s3.ACCESS_KEY))
        return said.err

    def training(place):
        return refusal("train", "recipe.yaml", "runtime=local", f"run_dir={place}")

    write_object(Url.parse(url) / "model/notes.txt", b"mine")
    assert "holds other objects" in training(url) and stored(url) == ["model/notes.txt"]
    assert all("the bucket absent does not exist" in training(f"{s}://absent/run") for s in ("s3", "S3"))
    assert all("two slashes" in training(f"{s}:/runs/first") for s in ("s3", "S3", "gs"))
    assert "cannot be reached" in training(f"{url}?endpoint_override=http://127.0.0.1:{free_port()}")
    assert "holds credentials" in training(f"s3://{s3.ACCESS_KEY}:{s3.SECRET_KEY}@runs/first")
    assert "a bucket and a path" in training("s3://runs") and "not supported" in training("ftp://runs/first")
    assert "no run.json" in refusal("report", url) and "No run on this machine" in refusal("scale", url, "--engines=2")
    assert "in a bucket" in refusal("serve", "recipe.yaml", f"run_dir={url}") + refusal("rollback", url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.SECRET_KEY + "0")
    assert "credentials are missing or wrong" in training(url)
    assert not list(project.glob("s3:"))


def downloaded(url, folder):
    for name in stored(url):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(read_object(Url.parse(url) / name))
    return folder


@pytest.mark.long
def test_a_run_that_is_killed_during_an_upload_resumes_from_an_empty_disk(url, relay, project):
    settings = (f"run_dir={url}", "steps=6", "checkpoint.every=2", "checkpoint.keep=1")
    relay.hold = lambda request: request.startswith(("PUT", "POST")) and "step-000004/learner/exp_avg_sq" in request
    with start_training(project, *settings, "learner.ranks=2") as killed:
        killed.until(relay.is_holding.is_set)
        killed.until(lambda: stored(url, "checkpoints/step-000004"))
        time.sleep(1)
    relay.hold = None
    assert steps(open_run(url)) == [2] and ".lease" in stored(url)
    used = {row["version"] for row in RunFolder(working_folder(url)).rows("versions")}
    assert not list((project / "cache").rglob("*.safetensors"))  # The ranks needed no folder of the driver's.
    shutil.rmtree(project / "cache")

    assert "Resuming from step 2" in train(project, *settings, "runtime=local")
    copy = downloaded(url, project / "copy")
    assert_accounted(copy, 6)
    run = rl.load_run(url)
    assert run.status == "finished" and min(row["version"] for row in run.metrics[2:]) > max(used)
    assert os.listdir(copy / "checkpoints") == ["step-000006"] and (run.model / "model.safetensors").exists()
    assert RunFolder(copy).checkpoints.latest(pytest.fail).step == 6
    assert not [path for path in copy.rglob("*") if path.is_file() and s3.SECRET_KEY.encode() in path.read_bytes()]


@pytest.mark.long
def test_training_outlasts_an_outage_and_every_command_reads_the_result(url, relay, project):
    def outage_at_first_checkpoint(request):
        if "/learner/" in request and request.startswith(("PUT", "POST")):
            relay.is_down, relay.hold = True, None
            threading.Timer(8, setattr, (relay, "is_down", False)).start()
            return True

    relay.hold = outage_at_first_checkpoint
    settings = ("checkpoint.every=2", "checkpoint.evaluated=true", "eval.every=3")
    assert "can be reached again" in train_here(f"run_dir={url}", *settings)
    assert_accounted(downloaded(url, project / "copy"), 4)
    assert not [event for event in rl.load_run(url).events if event["kind"] == "restart"]

    shutil.rmtree(project / "cache")
    relay.requests.clear()
    with served(url) as address:
        (summary,) = httpx.get(f"{address}summary", timeout=60).json()["runs"]
        assert summary["episodeSteps"]["train"] == [1, 2, 3, 4]
        query = {"run": summary["name"], "split": "train", "step": 2, "line": 0}
        assert len(httpx.get(f"{address}group", params=query, timeout=60).json()["told"]) == 8
    assert {path.name for path in (project / "cache").rglob("episodes/*")} == {"step-000002.jsonl.gz"}
    assert main(["report", url]) == 0 and (project / "report.html").exists()
    assert not [r for r in relay.requests if "/checkpoints/" in r or r.endswith(".safetensors")]
    assert main(["select", url]) == 0 and (project / "selected/model.safetensors").exists()
    rows = rl.evaluate("recipe.yaml", "runtime=local", models=[url, f"{url}@2", f"{url}@3"], show=None)
    assert [row["subject"] for row in rows] == [f"{url}@{step}" for step in (4, 2, 3)]
    model, relay.is_down = fetch_model(f"{url}/model", weights=True), True
    assert fetch_model(f"{url}/model", weights=True) == model
    relay.is_down = False
    assert "already finished" in train_here(f"run_dir={url}", *settings)
    assert "Resuming from step 4" in train_here(f"run_dir={url}", *settings, "steps=5")


@pytest.mark.long
def test_a_pipeline_goes_on_from_another_machine_and_runs_a_changed_stage_again(url, project, monkeypatch):
    stages = {
        "sample": {"use": "rejection_sampling", "samples": 8, "min_reward": 0},
        "imitate": {"use": "sft", "train": "sample", "batch_size": 2, "epochs": 1},
        "tune": {"use": "rl", "steps": 2},
        "best": {"use": "select"},
    }
    settings = ("recipe.yaml", "runtime=local", f"run_dir={url}", "rollout.stop=[a, e, i, o, s, t]", {"stages": stages})
    first = rl.train(*settings)
    assert (first.model / "model.safetensors").exists() and list(first.stages) == list(stages)
    assert first.stages["tune"].recipe["model"] == f"{url}/stages/imitate/model"

    monkeypatch.setenv("RL_CACHE", str(project / "elsewhere"))
    second = rl.train(*settings, "stages.tune.seed=1")
    assert {name.partition("/")[0] for name in stored(url, "discarded")} == {"001-tune", "002-best"}
    assert second.status == "finished" and "config.json" in stored(url, "discarded/001-tune/model")
    assert main(["report", url]) == 0


@pytest.mark.long
def test_a_job_brings_its_credentials_and_restarts_a_lost_learner_from_the_bucket(url, relay, project):
    settings = (f"run_dir={url}", "steps=5", "checkpoint.every=2", "job.secrets=AWS_SECRET_ACCESS_KEY")
    relay.hold = lambda request: request.startswith(("PUT", "POST")) and "step-000004/learner/rank" in request
    with ray_head("--num-cpus=2", AWS_SECRET_ACCESS_KEY="the nodes have a wrong one") as env:
        env["AWS_SECRET_ACCESS_KEY"] = s3.SECRET_KEY
        with Started([BIN / "rl", "submit", "recipe.yaml", "--no-check", *settings], project, env) as job:
            job.until(relay.is_holding.is_set)
            relay.hold = None
            strike(working_folder(url), "learner-0")
            assert job.process.wait(240) == 0, job.output
    assert "Starting the learner again from step 2" in job.output and s3.SECRET_KEY not in job.output
    assert_accounted(downloaded(url, project / "copy"), 5)
    assert steps(open_run(url)) == [5, 4] and "001/metrics.jsonl" in stored(url, "discarded")
