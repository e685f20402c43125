"""`rl list`: every installed plugin, described from its own docstring and signature."""

import inspect
import textwrap
import typing

from rl.config.layers import shipped_recipes
from rl.core.errors import UserError, nearest
from rl.core.plugins import Kind, Plugin, registered


def catalogue(only: str | None = None) -> str:
    sections: dict[str, dict[str, list[str]]] = {}
    for kind in typing.get_args(Kind):
        names = [name for name in sorted(registered(kind)) if only in (None, name, kind, f"{kind}s", f"{kind}es")]
        sections[kind] = {name: _describe(Plugin(kind, name)) for name in names}
    sections["recipe"] = {
        name: [path.read_text().partition("\n")[0].lstrip("# ")]
        for name, path in sorted(shipped_recipes().items())
        if only in (None, name, "recipe", "recipes")
    }
    if not any(sections.values()):
        known = [*sections, *(name for kind in typing.get_args(Kind) for name in registered(kind))]
        raise UserError(f"Nothing is named {only}. {nearest(str(only), known)}")
    return "\n\n".join(
        "\n".join([kind, *map(_entry, entries.items())]) for kind, entries in sections.items() if entries
    )


def _entry(entry: tuple[str, list[str]]) -> str:
    lines = [line for paragraph in entry[1] for line in textwrap.wrap(paragraph, 90)]
    return f"  {entry[0]:<17} " + ("\n" + " " * 20).join(lines)


def _describe(plugin: Plugin) -> list[str]:
    try:
        target = plugin.load()
    except UserError as error:  # One broken package must not hide the others.
        return [f"Cannot be loaded: {str(error).splitlines()[0]}"]
    if isinstance(target, dict):
        return [", ".join(f"{key}: {value}" for key, value in target.items())]
    parameters = plugin.parameters()
    if plugin.kind == "method":  # Its options are the fields of its `Config`.
        parameters = {name: p for name, p in inspect.signature(target.Config).parameters.items() if name != "use"}
    options = ", ".join(map(_option, parameters.values()))
    return [(inspect.getdoc(target) or "").partition("\n\n")[0], options and f"Options: {options}"]


def _option(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_KEYWORD:
        return "..."
    if parameter.default is parameter.empty:
        return f"{parameter.name} (required)"
    shown = isinstance(parameter.default, str | int | float)
    return f"{parameter.name}={parameter.default!r}" if shown else parameter.name
