"""What can be shown of `docker` and `podman` without an engine. test_runtimes.py needs one."""

import json
import shutil
import socketserver
import sys
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler

import pytest

import rl
from rl.sandbox.images import unpacked
from tests.integration.sandbox.test_runtimes import bash
from tests.integration.sandbox.test_sandbox import assert_it_dies_with_its_caller
from tests.support.helpers import write


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """What the real client asks of a server of ours, which has every image and creates no container."""
    if not shutil.which("docker"):
        pytest.skip("the docker client is not installed")
    created = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Api-Version", "1.43")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer(200, {"Id": "sha256:1", "Config": {}})

        def do_POST(self):
            created.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(500, {"message": "this is no engine"})

        def log_message(self, *_):
            pass

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socketserver.UnixStreamServer(f"{folder}/socket", Handler) as server,
    ):
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/socket")
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield created
        server.shutdown()


@pytest.mark.parametrize("network", [False, True])
def test_the_real_client_turns_our_flags_into_these_limits(requests, cache_of_images, network):
    options = {"memory_mb": 300, "processes": 20, "cpus": 0.5, "network": network}
    with (
        pytest.raises(rl.InfrastructureError, match=r"did not start.*this is no engine"),
        rl.Sandbox.load({"use": "docker", **options}).open("debian:12"),
    ):
        pass
    (container,) = requests
    host = container["HostConfig"]
    assert (container["Image"], container["User"], container["Entrypoint"]) == (
        "debian:12",
        "0:0",
        ["/.inflight/loader"],
    )
    assert (host["Memory"], host["MemorySwap"], host["PidsLimit"], host["NanoCpus"]) == (300 << 20, 300 << 20, 21, 5e8)
    assert (host["NetworkMode"], host["AutoRemove"], host["Init"]) == ("default" if network else "none", True, False)
    assert [(mount["Target"], mount["ReadOnly"]) for mount in host["Mounts"]] == [
        ("/.inflight", True),
        ("/.inflight-socket", True),
    ]
    assert host["Mounts"][0]["Source"].startswith(str(cache_of_images))


@pytest.mark.parametrize("use", ["docker", "podman"])
def test_a_missing_client_or_engine_is_explained(use, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rl.UserError, match=rf"(?s){use} is not on the PATH.*sandbox: bubblewrap"):
        rl.Sandbox.load(use)
    write(tmp_path / use, "#!/bin/sh\necho cannot connect >&2; exit 1").chmod(0o755)
    with pytest.raises(rl.UserError, match=rf"(?s){use} has no engine to use: cannot connect.*sandbox: bubblewrap"):
        rl.Sandbox.load(use)


def test_the_supervisor_connects_back_and_ends_with_its_caller(tmp_path, monkeypatch):
    """The client is a stand-in, which starts the entry point with the two mounts under bubblewrap."""
    (root,) = unpacked("host-tools", 60).layers
    client = f"""\
        #!{sys.executable} -IS
        import csv, os, sys
        words = sys.argv[1:]
        if words[0] == "run":
            command = ["bwrap", "--unshare-pid", "--as-pid-1", "--proc", "/proc", "--dev", "/dev"]
            for name in ("usr", "bin", "lib", "lib64"):
                command += ["--ro-bind", {str(root)!r} + "/" + name, "/" + name]
            for mount in csv.reader(word for flag, word in zip(words, words[1:]) if flag == "--mount"):
                command += ["--ro-bind", mount[1].removeprefix("source="), mount[2].removeprefix("target=")]
            entrypoint, _, *arguments = words[words.index("--entrypoint") + 1 :]
            os.execvp("bwrap", [*command, entrypoint, *arguments])
        print('[{{"Config": {{"Env": ["WORD=hello"], "WorkingDir": "/app"}}}}]')
        """
    write(tmp_path / "podman", client).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with rl.Sandbox.load("podman").open("any") as (workspace,):
        assert bash(workspace, "echo $WORD $PWD $PPID") == "hello /app 1\n"
    mark = str(uuid.uuid4())
    assert_it_dies_with_its_caller("podman", "any", ["setsid", "-f", "bash", "-c", f"exec -a {mark} sleep 600"], mark)
