"""Unpacking and building images without an engine."""

import os
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from tarfile import LNKTYPE, SYMTYPE

import pytest
import zstandard

import rl
from rl.sandbox.cache import cached
from rl.sandbox.images import unpacked
from tests.integration.sandbox.test_runtimes import bash, load
from tests.support.helpers import write
from tests.support.images import docker_archive, layer, oci_layout

LOWER = [("a/old", "1"), ("a/deep/old", "1"), ("b/gone", "1"), ("b/kept", "1"), ("c", "file"), ("d/x", "1")]
UPPER = [
    *(("a/new", "2"), ("a/deep/new", "2"), ("a/.wh..wh..opq", "")),
    *(("b/.wh.gone", ""), ("b/both", "2"), ("b/.wh.both", "")),
    *(("c", None), ("c/inner", "2"), ("d", "2"), ("hard", "b/kept", LNKTYPE)),
]
MERGED = {"a/new": "2", "a/deep/new": "2", "b/kept": "1", "b/both": "2", "c/inner": "2", "d": "2", "hard": "1"}


def files_of(source):
    (root,) = unpacked(str(source), 60).layers
    paths = (path for path in root.rglob("*") if path.is_file() and path.parent.name != "etc")
    return {str(path.relative_to(root)): path.read_text() for path in paths}


def packed(folder, path, mode="w"):
    with tarfile.open(path, mode) as archive:
        archive.add(folder, ".")
    return path


def test_every_form_of_an_image_gives_the_same_root(tmp_path):
    layers = [layer(*LOWER, compression="gz"), zstandard.compress(layer(*UPPER))]
    config = {"Env": ["A=b=c", "PATH=/own"], "WorkingDir": "/w"}
    layout = oci_layout(tmp_path / "layout", layers, **config)
    with_config = [layout, packed(layout, tmp_path / "oci.tar"), docker_archive(tmp_path / "saved", layers, **config)]
    for source in with_config:
        image = unpacked(str(source), 60)
        assert (files_of(source), image.workdir) == (MERGED, "/w")
        assert image.env == {"A": "b=c", "PATH": "/own", "HOME": "/root"}
    for name, text in MERGED.items():
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text(text)
    assert files_of(tmp_path / "root") == files_of(packed(tmp_path / "root", tmp_path / "r.tgz", "w:gz")) == MERGED
    (tmp_path / "root/d").write_text("edited")
    assert files_of(tmp_path / "root")["d"] == "edited"


def test_no_link_leads_out_of_the_root(tmp_path):
    outside = tmp_path / "outside"
    for name in ("file", "hidden", "hosts"):
        write(outside / name, "mine")
    before = {path: path.stat() for path in (outside, *outside.iterdir())}
    links = [("abs", str(outside)), ("rel", "../" * 30 + str(outside)), ("leaf", f"{outside}/file")]
    links += [("etc", str(outside)), ("proc", str(outside))]
    upper = [("abs/one", "1"), ("rel/two", "2"), ("leaf", "3"), ("abs/.wh.hidden", ""), ("/top", "4")]
    image = docker_archive(tmp_path / "i.tar", [layer(*((*link, SYMTYPE) for link in links)), layer(*upper)])
    (root,) = unpacked(str(image), 60).layers
    inside = root / outside.relative_to("/")
    assert [path.read_text() for path in (inside / "one", inside / "two", root / "leaf", root / "top")] == list("1234")
    assert not (root / "proc").is_symlink()
    after = {path: path.stat() for path in (outside, *outside.iterdir())}
    assert {path: s.st_ctime_ns for path, s in after.items()} == {path: s.st_ctime_ns for path, s in before.items()}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([("../escaped", "x")], "leads out of the image"),
        ([("hard", "../../config.json", LNKTYPE)], "leads out of the image"),
        ([("hard", __file__, LNKTYPE)], "No such file"),
        ([("a/.wh...", "")], "names no file"),
        ([("loop", "loop", SYMTYPE), ("loop/x", "x")], "loop of links"),
    ],
)
def test_a_layer_that_points_outside_is_refused_and_leaves_nothing(tmp_path, cache_of_images, entries, message):
    with pytest.raises(rl.UserError, match=message):
        unpacked(str(docker_archive(tmp_path / "i.tar", [layer(*entries)])), 60)
    assert not [*cache_of_images.rglob("*.partial"), *cache_of_images.rglob("escaped")]


def test_a_bad_image_is_explained(tmp_path):
    whole = docker_archive(tmp_path / "whole.tar", [layer(("big", os.urandom(50_000)))]).read_bytes()
    (tmp_path / "cut.tar").write_bytes(whole[:20_000])
    for source, message in {
        tmp_path / "cut.tar": "cut.tar cannot be unpacked",
        write(tmp_path / "notes.txt", "no image"): "An image is a root folder",
        docker_archive(tmp_path / "other.tar", [], "s390x"): "for linux on s390x",
        tmp_path / "absent": "does not exist",
        "--output=x": "not the name of an image",
    }.items():
        with pytest.raises(rl.UserError, match=message):
            unpacked(str(source), 60)


def test_callers_that_ask_at_once_share_one_copy(cache_of_images):
    fills = []
    write(cache_of_images / "images/shared.partial/left", "by a killed process")
    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(lambda _: cached("shared", fills.append), range(8)))
    assert len(fills) == len(folders) == 1 and not list(folders.pop().iterdir())


def test_a_name_is_fetched_once_by_whichever_tool_works(tmp_path, monkeypatch):
    """The tools are stand-ins, since there is no registry to ask."""
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rl.UserError, match=r"(?s)none of skopeo, podman, docker.*apt-get install skopeo"):
        unpacked("team/app:1", 60)
    write(tmp_path / "skopeo", '#!/bin/sh\necho "denied $3" >&2; exit 1').chmod(0o755)
    with pytest.raises(rl.UserError, match="skopeo: denied docker://team/app:1"):
        unpacked("team/app:1", 60)
    with pytest.raises(rl.UserError, match="skopeo: denied docker://localhost:5000/app@sha256:12"):
        unpacked("localhost:5000/app:1.0-slim@sha256:12", 60)
    saved = docker_archive(tmp_path / "saved.tar", [layer(("hello", "there"))])
    program = f"""#!{sys.executable}
        import os, shutil, sys
        if sys.argv[1:] == ["pull", "--quiet", "team/app:1"]:
            os.rename({str(saved)!r}, {str(saved)!r} + ".pulled")
        else:
            shutil.copy({str(saved)!r} + ".pulled", sys.argv[sys.argv.index("--output") + 1])"""
    (tmp_path / "podman").write_text(program.replace("\n        ", "\n"))
    (tmp_path / "podman").chmod(0o755)
    assert files_of("team/app:1") == {"hello": "there"}
    monkeypatch.setenv("PATH", "")
    assert files_of("team/app:1") == {"hello": "there"}


def test_a_dockerfile_as_people_write_it(tmp_path):
    write(tmp_path / "two words.txt", "2")
    write(tmp_path / "run.sh", "#!/bin/sh\necho ran")
    text = r"""
        # syntax=docker/dockerfile:1
        ARG BASE=host-tools
        ARG OUTER=outer
        from --platform=linux/amd64 ${BASE} AS only
        ARG OUTER
        ENV OLD the older form
        ENV A='$OLD' B=${ABSENT:-"by default"} C=${OLD:+set} D=\$x E="a\"b"
        LABEL about="it's ignored"
        USER root
        WORKDIR /app
        WORKDIR inner
        COPY ["two words.txt", "/etc"]
        COPY --chown=5:5 --chmod=755 *.sh /usr/local/bin/
        SHELL ["/bin/bash", "-c"]
        RUN [ -n "$BASH" ] && echo "$OUTER <<NOT" $((1 << 2)) > log; sleep 600 &
        RUN ["touch", "$A"]
        RUN <<END
        # It is the script's own comment.
        echo script >> log
        END
        RUN cat >> log <<'END'
        $kept
        END
        CMD ["bash"]
        """
    (tmp_path / "Dockerfile").write_bytes(text.replace("\n        ", "\r\n").encode("utf-8-sig"))
    with load("bubblewrap").open(str(tmp_path / "Dockerfile")) as (workspace,):
        assert bash(workspace, 'echo "$OLD|$A|$B|$C|$D|$E"') == 'the older form|$OLD|by default|set|$x|a"b\n'
        assert bash(workspace, "pwd; ls; cat log; run.sh; ls /etc/two*") == (
            "/app/inner\n$A\nlog\nouter <<NOT 4\nscript\n$kept\nran\n/etc/two words.txt\n"
        )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("FROM host-tools", "a second FROM"),
        ("COPY --from=builder /a /b", "COPY --from"),
        ("RUN --mount=type=secret,id=a true", "RUN --mount"),
        ("ADD data.tar.gz /", "ADD of a URL or an archive"),
        ("USER agent", "USER agent"),
        ("ENV A=${B%x}", "the substitution"),
        ("RUNN true", "the instruction RUNN"),
        ("COPY one", "COPY needs a source and a destination"),
        ("RUN cat <<END", "the here-document has no end"),
    ],
)
def test_what_cannot_be_built_is_refused_before_building(tmp_path, line, message):
    with pytest.raises(rl.UserError, match=f"Dockerfile, line 2: {message}"):
        load("bubblewrap").check_image(str(write(tmp_path / "Dockerfile", f"FROM host-tools\n{line}")))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("RUN echo why >&2; exit 4", r"(?s)RUN failed with status 4.*why"),
        ("RUN sleep 600", r"(?s)RUN was stopped.*build_timeout_s"),
        ("COPY ../secret /", "../secret is not in"),
        ("COPY link /", "link is not in"),
    ],
)
def test_a_build_that_fails_names_its_line(tmp_path, line, message):
    dockerfile = write(tmp_path / "context/Dockerfile", f"FROM host-tools\n{line}")
    (tmp_path / "context/link").symlink_to(write(tmp_path / "secret", "hunter2"))
    sandbox = load("bubblewrap", build_timeout_s=0.5 if "sleep" in line else 60)
    with pytest.raises(rl.UserError, match=message) as raised, sandbox.open(str(dockerfile)):
        pass
    assert "Dockerfile, line 2" in str(raised.value)
