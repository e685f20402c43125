"""Checks a dashboard's JSON against the models that Grafana generates from its schemas.

The SDK reads JSON leniently: it drops fields that it does not know, and checks no value. So the JSON is read with
it, and then each field must have survived, and must have the type that the model declares.
"""

import enum
import functools
import json
import types
import typing
import warnings

from grafana_foundation_sdk.cog.encoder import JSONEncoder

with warnings.catch_warnings():
    # The SDK prefers a newer format, which the Grafana of compose.yaml does not read by default.
    warnings.simplefilter("ignore", DeprecationWarning)
    from grafana_foundation_sdk.cog import plugins, runtime
    from grafana_foundation_sdk.models import dashboard, units

UNITS = {value for name, value in vars(units).items() if name[0].isupper()}
_hints = functools.cache(typing.get_type_hints)


def faults(written):
    """What Grafana's models have against a dashboard, as a list of texts."""
    plugins.register_default_plugins()
    board = dashboard.Dashboard.from_json(written)
    found = [*_faults_of(board, written, "dashboard")]
    for panel in board.panels:
        if isinstance(panel, dashboard.Panel):
            found += _panel_faults(panel)
    return found


def _faults_of(model, written, place):
    yield from _unknown_fields(written, json.loads(JSONEncoder().encode(model)), place)
    yield from _wrong_types(model, place)


def _panel_faults(panel):
    """The schema leaves these open, since plugins can add to them."""
    kind = runtime.panelcfg_config(panel.type_val)
    if kind is None:
        yield f"{panel.title}: no panel has the type {panel.type_val}"
        return
    if panel.field_config.defaults.unit not in UNITS:
        yield f"{panel.title}: no unit is called {panel.field_config.defaults.unit}"
    for override in panel.field_config.overrides:
        for setting in override.properties:
            custom = {setting.id_val.removeprefix("custom."): setting.value}
            yield from _faults_of(kind.field_config_from_json_hook(custom), custom, f"{panel.title}: override")


def _unknown_fields(written, kept, place):
    if isinstance(written, dict):
        for key, value in written.items():
            if key in kept:
                yield from _unknown_fields(value, kept[key], f"{place}.{key}")
            else:
                yield f"{place}: unknown field {key}"
    elif isinstance(written, list):
        for index, (one, other) in enumerate(zip(written, kept, strict=True)):
            yield from _unknown_fields(one, other, f"{place}[{index}]")


def _wrong_types(value, place):
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _wrong_types(item, f"{place}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _wrong_types(item, f"{place}.{key}")
    elif hasattr(value, "to_json"):
        for name, hint in _hints(type(value)).items():
            field = getattr(value, name)
            if not _fits(field, hint):
                yield f"{place}.{name}: {field!r} is not {hint}"
            yield from _wrong_types(field, f"{place}.{name}")


def _fits(value, hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, arguments[1]) for item in value.values())
    if issubclass(hint, enum.Enum):
        return value in list(hint)
    return isinstance(value, (int, float) if hint is float else hint)
