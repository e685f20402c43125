"""Rules of the design that import-linter cannot express."""

import re

from rl.core.plugins import registered
from tests.support.helpers import ROOT

SEE_THE_RECIPE = {"config", "methods", "trainer", "workflows"}


def sources():
    return {path.relative_to(ROOT / "rl"): path.read_text() for path in (ROOT / "rl").rglob("*.py")}


def test_the_lower_layers_take_sections_and_never_the_whole_recipe():
    importing = [path for path, text in sources().items() if re.search(r"import .*\bRecipe\b", text)]
    assert importing and {path.parts[0] for path in importing} <= SEE_THE_RECIPE


def test_nothing_imports_a_kind_of_stage_but_the_methods():
    kinds = "|".join(registered("method"))
    importing = [path for path, text in sources().items() if re.search(rf"rl\.methods\.({kinds})\b", text)]
    assert importing and {path.parts[0] for path in importing} == {"methods"}


def test_every_package_is_in_the_wheel():
    packages = {".".join(("rl", *path.parts[:-1])) for path in sources()}
    assert [name for name in packages if f'"{name}",' not in (ROOT / "pyproject.toml").read_text()] == []
