"""`rl new`: a plugin's files, from the templates beside this module."""

import importlib.util
import keyword
import re
from pathlib import Path
from string import Template

from rl.core.errors import UserError

_TEMPLATES = Path(__file__).parent / "templates"


def scaffold(kind: str, name: str) -> list[Path]:
    module, folder = name.replace("-", "_").lower(), Path(name)
    if not re.fullmatch(r"[a-z]\w*", module, re.ASCII) or keyword.iskeyword(module):
        raise UserError(
            f"{name!r} cannot name a Python module.\nUse letters, digits and underscores, such as word_game."
        )
    if folder.exists():
        raise UserError(f"{folder} already exists, and is left as it is.\nChoose another name.")
    if importlib.util.find_spec(module):  # Its test would import the library instead.
        module = f"{module}_{kind}"
    words = {"name": module, "Name": module.title().replace("_", "")}
    targets = {"plugin": f"{module}.py", "recipe": f"{module}.yaml", "test": f"test_{module}.py"}
    folder.mkdir()
    for part, target in targets.items():
        (folder / target).write_text(Template((_TEMPLATES / f"{kind}_{part}.txt").read_text()).substitute(words))
    return [folder / target for target in targets.values()]
