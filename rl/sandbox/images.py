"""From what a task calls its image to a root folder in the cache."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.core.errors import InfrastructureError, UserError
from rl.sandbox.archives import unpack
from rl.sandbox.cache import cache_folder, cached, hand_over, key_of, remove_tree, stamps, walk
from rl.sandbox.host_programs import TOOLKIT_AT, fill_with_host_tools, host_tools
from rl.sandbox.layers import within

HOST_TOOLS = "host-tools"
"""The name of an image that is made of this machine's shell and text tools, and so needs no download."""

IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@-]*")
_DEFAULTS = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
_FETCHERS = ("skopeo", "podman", "docker")
_TAG_BEFORE_DIGEST = re.compile(r":[\w.-]+(?=@)")  # Engines ignore it, and skopeo refuses it.
_SAVE_IT = "Or save the image on another machine, and give that file in the sandbox's `images`."


@dataclass(frozen=True)
class Image:
    """An image that is ready to run."""

    id: str
    env: dict[str, str]
    workdir: str
    layers: list[Path] = field(default_factory=list)
    """Lowest first. An engine keeps its own."""

    @classmethod
    def configured(cls, id: str, config: dict[str, Any], layers: Sequence[Path] = ()) -> "Image":
        """`config` is as in the OCI image specification, and as engines print it."""
        env = dict(entry.partition("=")[::2] for entry in config.get("Env") or [])
        return cls(id, _DEFAULTS | env, config.get("WorkingDir") or "/", list(layers))


def is_path(source: str) -> bool:
    """Decided by its spelling, so that a folder that happens to be called `ubuntu` changes nothing."""
    return source.startswith(("/", ".", "~"))


def is_dockerfile(source: str) -> bool:
    return is_path(source) and Path(source).name == "Dockerfile"


def is_local(source: str) -> bool:
    return source == HOST_TOOLS or is_path(source)


def path_of(source: str) -> Path:
    return Path(source).expanduser().resolve()


def require_valid(source: str) -> None:
    if is_path(source) and not path_of(source).exists():
        raise UserError(f"The image {source} does not exist.\nCorrect the path. Every worker must see it.")
    if not is_path(source) and not IMAGE_NAME.fullmatch(source):
        raise UserError(f"{source!r} is not the name of an image.\nWrite it as in debian:12, or a path as in ./root.")


def require_obtainable(source: str) -> None:
    require_valid(source)
    if not (is_local(source) or _fetchers() or (cache_folder() / _fetched_name(source)).is_dir()):
        raise UserError(
            f"The image {source} must be fetched, but none of {', '.join(_FETCHERS)} is on the PATH.\n"
            f"Install skopeo, which needs no engine (apt-get install skopeo). {_SAVE_IT}"
        )


def unpacked(source: str, timeout_s: float) -> Image:
    """Unpacks an image, unless that has been done. A name is fetched once, and a path again when its files change."""
    require_obtainable(source)
    if source == HOST_TOOLS:
        tools = stamps(tool.resolve() for tool in host_tools())
        return _stored(f"{HOST_TOOLS}-{key_of(tools)}", lambda root: fill_with_host_tools(root))
    if is_path(source):
        path = path_of(source)
        if cache_folder().is_relative_to(path):
            raise UserError(f"The image {source} holds the cache of images.\nName a root folder, or move RL_CACHE.")
        return _stored(
            f"root-{key_of(stamps(walk(path) if path.is_dir() else [path]))}", lambda root: unpack(path, root)
        )
    return _stored(_fetched_name(source), lambda root: _fetch(source, root, timeout_s))


def run_tool(command: Sequence[str], timeout_s: float) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout_s
        )
    except subprocess.TimeoutExpired as error:
        raise InfrastructureError(f"`{' '.join(command[:3])}` did not end within {timeout_s:g} s.") from error


def _stored(name: str, fill_root: Callable[[Path], dict[str, Any] | None]) -> Image:
    def fill(folder: Path) -> None:
        root = folder / "root"
        root.mkdir()
        config = fill_root(root) or {}
        _adapt(root)
        hand_over(root)
        (folder / "config.json").write_text(json.dumps(config))

    folder = cached(name, fill)
    return Image.configured(name, json.loads((folder / "config.json").read_text()), [folder / "root"])


def _adapt(root: Path) -> None:
    """Adds what an engine would. No place where we mount something is left a link."""
    for name in ("proc", "dev", TOOLKIT_AT.lstrip("/")):
        remove_tree(root / name)
        (root / name).mkdir()
    temporary, etc = within(root, "tmp"), within(root, "etc")
    for folder in (temporary, etc):
        folder.mkdir(parents=True, exist_ok=True)
    temporary.chmod(0o1777)
    files = {etc / "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n", etc / "resolv.conf": ""}
    apt = within(root, "etc/apt/apt.conf.d")
    if apt.is_dir():  # It would switch to a user of its own, and root is the only one.
        files[apt / "00-only-root"] = 'APT::Sandbox::User "root";\n'
    for path, text in files.items():
        remove_tree(path)
        path.write_text(text)


def _fetchers() -> list[str]:
    return [tool for tool in _FETCHERS if shutil.which(tool)]


def _fetched_name(name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9.]', '-', name)[-60:].lstrip('-.')}-{key_of(name, os.uname().machine)}"


def _fetch(name: str, root: Path, timeout_s: float) -> dict[str, Any]:
    saved, failures = root.with_name("saved"), []
    for tool in _fetchers():
        remove_tree(saved)
        if tool == "skopeo":
            source = f"docker://{_TAG_BEFORE_DIGEST.sub('', name)}"
            result = run_tool([tool, "copy", "--quiet", source, f"oci:{saved}:image"], timeout_s)
        else:
            save = [tool, "save", "--output", str(saved), name]
            result = run_tool(save, timeout_s)  # The engine may have it already, or may have built it.
            if result.returncode:
                pulled = run_tool([tool, "pull", "--quiet", name], timeout_s)
                result = pulled if pulled.returncode else run_tool(save, timeout_s)
        if not result.returncode:
            config = unpack(saved, root)
            remove_tree(saved)
            return config
        failures.append(f"{tool}: {result.stderr.strip()[-300:]}")
    causes = "\n".join(failures)
    raise UserError(f"The image {name} could not be fetched.\n{causes}\nCorrect the name, or log in. {_SAVE_IT}")
