"""Downloads from a mirror that serves files, but neither listings nor the hub's error codes."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import models

COMMIT = "a" * 40
FETCH = """
import sys
from rl.core.errors import UserError
from rl.models.files import ModelFiles

for name in sys.argv[1:]:
    try:
        files = ModelFiles.find(name)
        print(files.revision, *sorted(path.name for path in files.folder().iterdir()))
    except UserError as error:
        print(str(error).splitlines()[0])
"""


@pytest.fixture
def mirror(tmp_path):
    models.save(tmp_path / "us/whole")
    models.build().save_pretrained(tmp_path / "us/sharded", max_shard_size="300KB")
    models.build().config.save_pretrained(tmp_path / "us/empty")
    models.save_with_tower(tmp_path / "us/tower", "mistral3", template=None)
    for name in ("chat_template.json", "processor_config.json", "consolidated.safetensors"):
        (tmp_path / "us/tower" / name).write_text("{}")

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            model, _, rest = self.path[1:].partition("/resolve/")
            path = tmp_path / model / rest.partition("/")[2]
            data = path.read_bytes() if rest and path.is_file() else b""
            self.send_response(200 if data else 404)
            if data:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_model_is_fetched_without_a_listing_and_then_needs_no_network(mirror, tmp_path):
    def fetch(*names, offline="0"):
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": mirror, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": offline}
        command = [sys.executable, "-c", FETCH, *(f"us/{name}" for name in names)]
        return subprocess.check_output(command, env=env, text=True, timeout=120).splitlines()

    whole, sharded, empty, absent, tower = fetch("whole", "sharded", "empty", "absent", "tower")
    (tmp_path / "us/tower/consolidated.safetensors").unlink()  # A second copy of the weights, which is not fetched.
    for line, name in ((whole, "whole"), (sharded, "sharded"), (tower, "tower")):
        assert line.split() == [COMMIT, *sorted(path.name for path in (tmp_path / "us" / name).iterdir())]
    assert sharded.count(".safetensors ") > 2
    assert "no complete safetensors weights" in empty and "the hub did not supply it" in absent
    assert fetch("whole", "sharded", offline="1") == [whole, sharded]
