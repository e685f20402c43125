"""Images that are made offline, and the sandboxes that can run them here."""

import hashlib
import io
import json
import os
import platform
import shutil
import tarfile
from pathlib import Path

import pytest

import rl
from rl.sandbox.images import unpacked

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
RUNTIMES = ("bubblewrap", "docker", "podman")


@pytest.fixture(scope="session")
def cache_of_images(tmp_path_factory):
    return tmp_path_factory.mktemp("cache, with spaces:and more")


@pytest.fixture(autouse=True)
def private_cache(cache_of_images, monkeypatch):
    """Import it, with `cache_of_images`, to keep a module's images out of the user's cache."""
    monkeypatch.setenv("RL_CACHE", str(cache_of_images))


def require_runtime(use):
    """Where there is plainly no engine, none is asked."""
    if use == "bubblewrap":
        return
    has_address = use == "podman" or os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()
    if not (shutil.which(use) and has_address):
        pytest.skip(f"{use} has no engine here")
    try:
        rl.Sandbox.load(use)
    except rl.UserError as error:
        pytest.skip(str(error))


def layer(*entries, compression=""):
    """Each entry is (name, text), (name, None) for a folder, or (name, target, a type of link)."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as archive:
        for name, content, *kind in entries:
            entry, data = tarfile.TarInfo(name), b""
            if kind:
                entry.type, entry.linkname = kind[0], content
            elif content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o555
            else:
                data = content if isinstance(content, bytes) else content.encode()
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def shell_layer():
    """A root with a shell and text tools, and no Python."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(unpacked("host-tools", 60).layers[0], ".")
    return packed.getvalue()


def docker_archive(path, layers, architecture=ARCHITECTURE, **config):
    """As `docker save` writes it. The order of its members is not that of the layers."""
    names = [f"{len(layers) - index}/layer.tar" for index in range(len(layers))]
    described = json.dumps({"os": "linux", "architecture": architecture, "config": config})
    manifest = json.dumps([{"Config": "config.json", "RepoTags": ["mine:1"], "Layers": names}])
    members = sorted(zip(names, layers, strict=True))
    path.write_bytes(layer(*members, ("config.json", described), ("manifest.json", manifest)))
    return path


def oci_layout(folder, layers, **config):
    """With an index inside the index, which also lists another machine's image."""
    (folder / "blobs/sha256").mkdir(parents=True)

    def blob(content, **more):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256" / digest).write_bytes(data)
        return {"digest": f"sha256:{digest}", "size": len(data)} | more

    described = blob({"os": "linux", "architecture": ARCHITECTURE, "config": config})
    manifest = {"schemaVersion": 2, "config": described, "layers": list(map(blob, layers))}
    images = [
        blob({"layers": []}, platform={"os": "linux", "architecture": "s390x"}),
        blob(manifest, platform={"os": "linux", "architecture": ARCHITECTURE}),
    ]
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [blob({"manifests": images})]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder
