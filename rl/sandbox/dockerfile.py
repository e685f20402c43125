"""Reading the Dockerfiles that can be built without an engine."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rl.core.errors import UserError
from rl.core.text import read_text
from rl.sandbox.images import IMAGE_NAME

_BUILT = ("RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "SHELL")
# They say how a container is started, or describe it, and change no file.
_IGNORED = ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_HARMLESS_FLAGS = re.compile(r"--(chown=.*|chmod=[0-7]{3,4}|link(=.*)?|platform=.*|mount=.*\btype=cache\b.*)")
_HEREDOC = re.compile(r"""(?<!\S)\d?<<-?\s*(["']?)([A-Za-z_][\w.-]*)\1""")
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_WORD = re.compile(rf"""(?:\\.|{_QUOTED}|\$\{{[^}}]*\}}|\S)+""")
_VARIABLE = (
    r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?:(?P<operator>:?[-+])(?P<word>(?:\$\{\w+\}|[^}])*))?\}|(?P<unknown>\$\{)"
)
_ARCHIVE = re.compile(r"://|^git@|\.(tar|tgz|tbz2?|txz|tar\.\w+)$")
_REMEDY = "Use `sandbox: docker` or `podman`, or build the image elsewhere and name that."


@dataclass(frozen=True)
class Instruction:
    """One instruction, with its continuation lines joined and its --flags set apart."""

    place: str
    name: str
    text: str
    flags: dict[str, str]

    def refused(self, what: str) -> UserError:
        return UserError(f"{self.place}: {what} cannot be built without a container engine.\n{_REMEDY}")

    @property
    def listed(self) -> list[str] | None:
        """Its arguments, if they are written as a JSON list."""
        try:
            value = json.loads(self.text)
        except ValueError:  # Then it is in the shell's form, as is `RUN [ -f x ]`.
            return None
        return value if isinstance(value, list) and all(isinstance(word, str) for word in value) else None

    def words(self, variables: Mapping[str, str]) -> list[str]:
        return [self.expand(word, variables) for word in self.listed or _WORD.findall(self.text)]

    def expand(self, text: str, variables: Mapping[str, str], quoted: bool = False) -> str:
        """Removes quotes and replaces variables, as Docker does outside RUN."""

        def replace(found: re.Match[str]) -> str:
            if found["unknown"]:
                raise self.refused(f"the substitution in {text}")
            if found[0].startswith("\\"):
                return found[0][1]
            if found[0].startswith("'"):
                return found[0][1:-1]
            if found[0].startswith('"'):
                return self.expand(found[0][1:-1], variables, quoted=True)
            value, operator = variables.get(found["bare"] or found["name"]), found["operator"] or ""
            is_set = bool(value) if operator.startswith(":") else value is not None
            if operator.endswith("+" if is_set else "-"):
                return self.expand(found["word"], variables, quoted)
            return value or ""

        return re.sub(rf'\\["$\\]|{_VARIABLE}' if quoted else rf"\\.|{_QUOTED}|{_VARIABLE}", replace, text)

    def assignments(self, variables: Mapping[str, str]) -> dict[str, str | None]:
        """What ENV or ARG sets. An ARG without a default gives None."""
        name, *rest = self.text.split(maxsplit=1)
        if self.name == "ENV" and "=" not in name:  # The older form, as in `ENV NAME the value`.
            if not rest:
                raise UserError(f"{self.place}: ENV {name} has no value.\nWrite ENV {name}=value.")
            return {name: self.expand(rest[0], variables)}
        pairs = (word.partition("=") for word in self.words(variables))
        return {name: value if equals else None for name, equals, value in pairs}


@dataclass(frozen=True)
class Dockerfile:
    """One stage: its base image, the ARGs before it, and the instructions that change it."""

    path: Path
    base: str
    arguments: dict[str, str]
    steps: list[Instruction]


def read_dockerfile(path: Path) -> Dockerfile:
    """Refuses all that `build` could not do, so that nobody waits for a build to learn of it."""
    base, arguments, steps = "", dict[str, str](), []
    for step in _instructions(path):
        _require_supported(step)
        if step.name == "FROM":
            if base:
                raise step.refused("a second FROM")
            base = step.words(arguments)[0]
            if base == "scratch" or not IMAGE_NAME.fullmatch(base):
                raise step.refused(f"FROM {base!r}")
        elif not base and step.name == "ARG":
            arguments |= {name: value or "" for name, value in step.assignments(arguments).items()}
        elif not base:
            raise UserError(f"{step.place}: {step.name} comes before FROM.\nStart the file with FROM and an image.")
        elif step.name in _BUILT:
            steps.append(step)
    if not base:
        raise UserError(f"{path} has no FROM.\nStart the file with FROM and an image.")
    return Dockerfile(path, base, arguments, steps)


def _require_supported(step: Instruction) -> None:
    if step.name not in (*_BUILT, *_IGNORED, "FROM", "USER"):
        raise step.refused(f"the instruction {step.name}")
    if not step.text:
        raise UserError(f"{step.place}: {step.name} has no arguments.\nAdd them, or remove the line.")
    if step.name in _IGNORED:
        return
    for flag, value in step.flags.items():
        if not _HARMLESS_FLAGS.fullmatch(f"--{flag}={value}"):
            raise step.refused(f"{step.name} --{flag}")
    if step.name == "USER" and step.text.partition(":")[0] not in ("root", "0"):
        raise step.refused(f"USER {step.text}")
    if step.name == "SHELL" and not step.listed:
        raise UserError(f'{step.place}: SHELL takes a JSON list.\nWrite it as in SHELL ["/bin/bash", "-c"].')
    if step.name in ("ENV", "ARG"):
        step.assignments({})
    if step.name in ("COPY", "ADD"):
        *sources, _ = step.words({})
        if not sources:
            raise UserError(f"{step.place}: {step.name} needs a source and a destination.\nAdd the missing one.")
        if step.text.startswith("<<"):
            raise step.refused(f"{step.name} from a here-document")
        if step.name == "ADD" and any(map(_ARCHIVE.search, sources)):
            raise step.refused("ADD of a URL or an archive")


def _instructions(path: Path) -> Iterator[Instruction]:
    lines = enumerate(read_text(path).split("\n"), 1)
    code = ((number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#"))
    for number, line in code:
        while line.rstrip().endswith("\\"):
            line = line.rstrip()[:-1] + next(code, (0, ""))[1]
        name, text = [*line.split(maxsplit=1), "", ""][:2]
        name, text, flags = name.upper(), text.strip(), {}
        while flag := re.match(r"--([\w-]+)(?:=(\S*))?\s*", text):
            flags[flag[1]], text = flag[2] or "", text[flag.end() :]
        place = f"{path}, line {number}"
        yield Instruction(place, name, _with_heredocs(text, lines, place) if name == "RUN" else text, flags)


def _with_heredocs(command: str, lines: Iterator[tuple[int, str]], place: str) -> str:
    """The shell reads here-documents itself, so they are only kept whole."""
    quotes = [found.span() for found in re.finditer(_QUOTED, command)]
    script = [command]
    for opening in _HEREDOC.finditer(command):
        if any(start < opening.start() < end for start, end in quotes):
            continue
        for _, line in lines:
            script.append(line)
            if line.lstrip("\t") == opening[2]:
                break
        else:
            raise UserError(f"{place}: the here-document has no end.\nAdd a line that holds only {opening[2]}.")
    if not _HEREDOC.fullmatch(command):
        return "\n".join(script)
    if script[1].startswith("#!"):
        raise UserError(f"{place}: a RUN script with #! cannot be built without a container engine.\n{_REMEDY}")
    return "\n".join(script[1:-1])  # With no command before it, it is the script.
