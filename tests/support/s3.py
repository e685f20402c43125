"""A real S3 server on loopback, SeaweedFS, and a relay in front of it that can fail."""

import json
import shutil
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
from pyarrow import fs

from tests.support.runs import Started, free_port

BUCKET = "runs"
ACCESS_KEY, SECRET_KEY = "AKIA7TEST4LOOP2BACK9", "s3cr3t0f1th3l00pb4ck5t0r3"

needs_server = pytest.mark.skipif(not shutil.which("weed"), reason="needs `weed`, from conda-forge's seaweedfs")


def variables(port):
    """With these the client asks nobody but that port."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
    }


@contextmanager
def s3_server(folder):
    """Gives its port, once it has the bucket `BUCKET`. The next write may wait some 15 s for it to warm up."""
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = set()
    while len(ports) < 8:
        ports.add(free_port())
    names = [f"{part}.{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("port", "port.grpc")]
    port_of = dict(zip(names, ports, strict=True))
    command = [
        *("weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", f"-dir={folder}"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=64"),
        *("-volume.minFreeSpace=0", "-master.electionTimeout=200ms", "-master.heartbeatInterval=50ms"),
        *(f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")),
        *(f"-{name}={port}" for name, port in port_of.items()),
    ]
    with pytest.MonkeyPatch.context() as patch, Started(command, folder) as server:
        for name, value in variables(port_of["s3.port"]).items():
            patch.setenv(name, value)
        endpoint = f"127.0.0.1:{port_of['s3.port']}"
        client = fs.S3FileSystem(endpoint_override=endpoint, scheme="http", allow_bucket_creation=True)

        def takes_objects():
            with suppress(OSError):
                client.create_dir(BUCKET)
                with client.open_output_stream(f"{BUCKET}/ready") as stream:
                    stream.write(b"x" * 4096)
                return True

        server.until(takes_objects)
        yield port_of["s3.port"]


class Relay:
    """Passes connections on to the server, unless it `is_down`. A request that `hold` picks gets no further."""

    def __init__(self, port):
        self.is_down, self.hold, self.is_holding = False, None, threading.Event()
        self.requests = []
        """The method and the path of each."""
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._target))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_request):
        is_held = False
        with source, suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_down:
                if is_request and data.startswith((b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")):
                    request = data.partition(b" HTTP/")[0].decode()
                    self.requests.append(request)
                    is_held = bool(self.hold and self.hold(request))
                if is_held:
                    self.is_holding.set()
                else:
                    target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
