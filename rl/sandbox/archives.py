"""Reading the forms in which an image is stored: a root folder or tarball, `docker save`, and OCI."""

import json
import platform
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import zstandard

from rl.core.errors import UserError
from rl.sandbox.layers import apply_layer, copy_folder, within

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_FORMS = "An image is a root folder, a tarball of one, the output of `docker save`, or an OCI archive or layout."
_DAMAGE = (tarfile.TarError, zstandard.ZstdError, zlib.error, EOFError, ValueError, LookupError, TypeError)
_MISPLACED = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)

_Open = Callable[[str], IO[bytes]]


def unpack(source: Path, root: Path) -> dict[str, Any]:
    """Fills `root`. Gives the `config` part of the image's configuration, which a bare root does not have."""
    try:
        return _unpack_folder(source, root) if source.is_dir() else _unpack_file(source, root)
    except (*_DAMAGE, *_MISPLACED) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"The image {source} cannot be unpacked: {cause}\n{_FORMS} Copy or save it again.") from error


def _unpack_folder(source: Path, root: Path) -> dict[str, Any]:
    names = {path.name for path in source.iterdir()}
    if _has_layers(names):
        return _unpack_layers(names, lambda name: within(source, name).open("rb"), root)
    copy_folder(root, source)
    return {}


def _unpack_file(source: Path, root: Path) -> dict[str, Any]:
    if tarfile.is_tarfile(source):  # Otherwise it may be a root in Zstandard, which only `apply_layer` reads.
        with tarfile.open(source) as archive:
            members = {member.name.removeprefix("./"): member for member in archive}

            def open_member(name: str) -> IO[bytes]:
                content = archive.extractfile(members[name]) if name in members else None
                if content is None:
                    raise tarfile.TarError(f"it lacks {name}")
                return content

            if _has_layers(set(members)):
                return _unpack_layers(set(members), open_member, root)
    with source.open("rb") as file:
        apply_layer(root, file)
    return {}


def _has_layers(names: set[str]) -> bool:
    is_root = bool(names & {"bin", "usr", "etc"})
    return not is_root and bool(names & {"manifest.json", "oci-layout"})


def _unpack_layers(names: set[str], open_file: _Open, root: Path) -> dict[str, Any]:
    def read(name: str) -> Any:
        with open_file(name) as file:
            return json.load(file)

    if "manifest.json" in names:
        manifest = _only(read("manifest.json"))
        config, layers = read(manifest["Config"]), manifest["Layers"]
    else:
        manifest = read("index.json")
        for _ in range(4):  # An index may list another index.
            if "manifests" in manifest:
                manifest = read(_blob(_only([entry for entry in manifest["manifests"] if _runs_here(entry)])))
        config, layers = read(_blob(manifest["config"])), list(map(_blob, manifest["layers"]))
    if not _runs_here({"platform": config}):
        raise ValueError(f"it is for {config.get('os')} on {config.get('architecture')}, not for this machine")
    for layer in layers:
        with open_file(layer) as file:
            apply_layer(root, file)
    return config.get("config") or {}


def _only(images: list[Any]) -> Any:
    if len(images) != 1:
        raise ValueError(f"it holds {len(images)} images for this machine, and must hold one")
    return images[0]


def _runs_here(entry: dict[str, Any]) -> bool:
    wanted, here = entry.get("platform") or {}, _ARCHITECTURES.get(platform.machine())
    return wanted.get("os", "linux") == "linux" and wanted.get("architecture", here) == here


def _blob(descriptor: dict[str, Any]) -> str:
    return "blobs/" + descriptor["digest"].replace(":", "/")
