"""Reads the public surface of the installed Inflight, in the form in which `surface.json` holds the release's."""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import rl
from rl.cli import build_parser


def parameters(function):
    def default(parameter):
        is_plain = parameter.default is None or isinstance(parameter.default, str | int | float | tuple)
        return "required" if parameter.default is parameter.empty else repr(parameter.default) if is_plain else "any"

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def described(target):
    if inspect.isfunction(target):
        return {"parameters": parameters(target)}
    if not inspect.isclass(target):
        return {}
    found = {"members": {}}
    if inspect.isfunction(target.__init__) and not getattr(target, "_is_protocol", False):
        found["parameters"] = parameters(target)
    if dataclasses.is_dataclass(target):
        found["fields"] = [field.name for field in dataclasses.fields(target)]
    for name in (name for name in dir(target) if not name.startswith("_")):
        member = getattr(target, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            found["members"][name] = {"parameters": parameters(member), "async": inspect.iscoroutinefunction(member)}
        elif isinstance(member, property):
            found["members"][name] = {}
    return found


def names():
    found = {name: described(getattr(rl, name)) for name in rl.__all__}
    return found | {f"testing.{name}": described(getattr(rl.testing, name)) for name in rl.testing.__all__}


def commands():
    """Each command's arguments and flags, with how many values they take and their defaults."""
    parser = build_parser()
    (subparsers,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {
        name: {
            " ".join(action.option_strings) or f"argument {index}": [action.nargs, action.default]
            for index, action in enumerate(command._actions)
        }
        for name, command in subparsers.choices.items()
    }


def routes():
    """From the source. The end-to-end tests call them."""
    sources = "".join(path.read_text() for path in Path(rl.__file__).parent.rglob("*.py"))
    return sorted({f"{verb.upper()} {path}" for verb, path in re.findall(r'web\.(get|post)\("([^"]+)"', sources)})


def metrics():
    """From the source, since a gauge exists only once it has a value."""
    sources = "".join(path.read_text() for path in Path(rl.__file__).parent.rglob("*.py"))
    served = [f"rl_serve_{name}" for name in re.findall(r'= (?:gauge|counter)\("(\w+)"', sources)]
    return sorted({*re.findall(r'"(rl_[a-z_]+)", *"', sources), *served})
