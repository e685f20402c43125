"""Finding a plugin by name, module or file, and checking its options against its signature."""

import functools
import importlib
import importlib.util
import inspect
import shlex
import sys
import typing
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, distributions
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

import pydantic
import xxhash

from rl.core.api import Env
from rl.core.errors import UserError, describe, nearest
from rl.core.objects import KEEP_OBJECT, ObjectName

Kind = Literal[
    "env",
    "grader",
    "algorithm",
    "advantage",
    "loss",
    "correction",
    "sandbox",
    "method",
    "transport",
    "parser",
    "optimizer",
    "curriculum",
    "callback",
]

_DATA_SOURCE = "a data file, relative to the recipe, or the name of a data set on the hub"
DataSource = Annotated[str, _DATA_SOURCE]
"""Annotates a plugin's option that names a data file, relative to the recipe, or a data set on the hub."""
_FUNCTION = "file.py:name, relative to the recipe, or package.module:name"
Function = Annotated[str, _FUNCTION, KEEP_OBJECT]
"""Annotates a plugin's option that names a function, as `file.py:name` or `package.module:name`."""
_COMMAND = "a command line, in which files are relative to the recipe"
Command = Annotated[str, _COMMAND]
"""Annotates a plugin's option that is a command line, in which files are relative to the recipe."""


@functools.cache
def registered(kind: Kind) -> dict[str, EntryPoint]:
    group = f"rl.{kind}es" if kind in ("loss", "sandbox") else f"rl.{kind}s"
    # `entry_points()` reads only a package's first copy, which may be an old build's `.egg-info` in a checkout.
    found: dict[str, EntryPoint] = {}
    for distribution in distributions():
        for point in distribution.entry_points.select(group=group):
            found.setdefault(point.name, point)
    return found


@dataclass(frozen=True)
class Plugin:
    """A recipe's reference to a plugin. `key` is its place there, and `folder` is searched for modules."""

    kind: Kind
    use: str
    options: dict[str, Any] = field(default_factory=dict)
    key: str = ""
    folder: str = "."

    def load(self) -> Any:
        """The function or class itself, or the object that was given from Python."""
        if isinstance(self.use, ObjectName):
            return self.use.target
        where = f"{self.key}.use" if self.key else self.kind
        if self.use.startswith("<"):
            raise UserError(
                f"{where}: {self.use} was given as a Python object, which a file cannot hold.\n"
                "Repeat the call that made this run, or put it in a file and write file.py:name."
            )
        source, _, name = self.use.rpartition(":")
        if not source and not registered(self.kind):
            raise UserError(
                "Inflight's installed metadata is older than its code.\nRun `make setup`, or `pip install -e .`."
            )
        if not source and self.use not in registered(self.kind):
            raise UserError(
                f"{where}: there is no {self.kind} named {self.use!r}. "
                f"{nearest(self.use, registered(self.kind))}\n"
                "For your own, write file.py:name or package.module:name."
            )
        if source.endswith(".py") and not Path(source).is_file():
            raise UserError(f"{where}: {source} does not exist.\nPaths are relative to the recipe.")
        try:
            if not source:
                return registered(self.kind)[self.use].load()
            module = _import(source, self.folder)
        except Exception as error:
            raise UserError(
                f"{where}: importing {source or self.use} failed: {describe(error)}\n"
                "Correct that code, or install what it needs."
            ) from error
        if not hasattr(module, name):
            own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
            raise UserError(f"{where}: {source} does not define {name}. {nearest(name, own)}")
        return getattr(module, name)

    def _signature(self) -> list[inspect.Parameter]:
        target = self.load()
        if self.kind == "env" and isinstance(target, Env):  # Its options went to its constructor.
            return []
        try:
            signature = inspect.signature(target, eval_str=True)
        except NameError:  # An annotation that only a type checker can see.
            signature = inspect.signature(target)
        return [p for p in signature.parameters.values() if p.kind is not p.VAR_POSITIONAL]

    def inputs(self) -> list[str]:
        """The arguments that the system passes to a function: its first, and an advantage's `values`."""
        names = [] if inspect.isclass(self.load()) else [parameter.name for parameter in self._signature()]
        if self.kind == "parser":  # The reply, its context and the tools.
            return names[:3]
        return names[: 2 if self.kind == "advantage" and names[1:2] == ["values"] else 1]

    def parameters(self) -> dict[str, inspect.Parameter]:
        """The options that it accepts."""
        return {parameter.name: parameter for parameter in self._signature()[len(self.inputs()) :]}

    def checked_options(self) -> dict[str, Any]:
        parameters = self.parameters()
        named = {name: p for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD}
        prefix = f"{self.key}." if self.key else ""
        checked = {}
        for name, value in self.options.items():
            if name in named:
                checked[name] = _convert(value, named[name].annotation, prefix + name)
            elif len(named) < len(parameters):
                checked[name] = value
            else:
                known = [*named, *RESERVED.get(self.kind, ())]
                raise UserError(f"{prefix}{name}: {self.use} has no such option. {nearest(name, known)}")
        if self.kind == "grader" and self.inputs() in (["completions"], ["prompts"], ["data_source"]):
            library = "verl" if self.inputs() == ["data_source"] else "trl"
            raise UserError(
                f"{self.use} is written for {library}.\nUse the grader {library}, with this as its `function`."
            )
        if self.kind == "optimizer" and inspect.isclass(self.load()):
            raise UserError(
                f"{prefix}use: {self.use} is a class.\nName a function that builds it: def make(groups): return ..."
            )
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in checked:
                raise UserError(f"{prefix}{name} is missing, and {self.use} needs it. Add it to the recipe.")
        return checked

    def build(self) -> Any:
        """An instance of the class, or the function with its options bound."""
        target, options = self.load(), self.checked_options()
        if not (inspect.isclass(target) or inspect.isroutine(target) or options):
            return target
        if not inspect.isclass(target):
            return functools.update_wrapper(functools.partial(target, **options), target)
        try:
            return target(**options)
        except Exception as error:
            raise UserError(f"{self.key or self.use}: {describe(error)}") from error


def load_function(name: str) -> Any:
    """What an option annotated `Function` names."""
    if isinstance(name, ObjectName):
        return name.target
    if ":" not in name:
        raise UserError(f"{name!r} does not name a function.\nWrite file.py:name or package.module:name.")
    try:
        return Plugin("grader", name).load()
    except UserError as error:
        raise UserError(str(error).removeprefix("grader: ")) from error


def split_command(command: str) -> list[str]:
    try:
        if words := shlex.split(command):
            return words
        raise ValueError("it is empty")
    except ValueError as error:
        raise UserError(f"{command!r} is not a command line: {error}.\nWrite it as for a shell.") from error


# Keys beside `use` that belong to the system. The schema fills this in.
RESERVED: dict[str, tuple[str, ...]] = {}


def path_kind(annotation: Any) -> Literal["path", "data", "function", "command"] | None:
    """Whether an option of this type names a file, and so is relative to the recipe."""
    if annotation is Path:
        return "path"
    if annotation == _DATA_SOURCE:
        return "data"
    if annotation == _FUNCTION:
        return "function"
    if annotation == _COMMAND:
        return "command"
    return next(filter(None, map(path_kind, typing.get_args(annotation))), None)


def _convert(value: Any, annotation: Any, where: str) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return pydantic.TypeAdapter(tuple[annotation], config=config).validate_python([value])[0]
    except pydantic.ValidationError as error:
        raise UserError(f"{where} is {value!r}. {error.errors()[0]['msg']}.") from error


_imported: dict[str, tuple[Path, int]] = {}


def _import(source: str, folder: str) -> ModuleType:
    path = Path(source).resolve()
    search = str(path.parent if source.endswith(".py") else Path(folder).resolve())
    if search not in sys.path:
        sys.path.append(search)  # Last, so that a user's file never shadows a library.
    if not source.endswith(".py"):
        return importlib.import_module(source)
    name = f"{path.stem}_{xxhash.xxh32_hexdigest(source.encode())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            # From the source, since cached bytecode would pass for an edit of the same size within a second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        _imported[name] = path, path.stat().st_mtime_ns
    return sys.modules[name]


def forget_edited_files() -> None:
    """Called when a recipe is loaded, so that a notebook's next run has the edits, and a run in progress does not."""
    for name, (path, modified) in list(_imported.items()):
        if not path.is_file() or path.stat().st_mtime_ns != modified:
            del _imported[name]
            sys.modules.pop(name, None)
