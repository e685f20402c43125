"""What differs between model families. Most models need no module here, and get the defaults of `Family`.

To add a family, write one module with a subclass of `Family`, and name it after the `model_type` in the model's
config.json. A module also serves the types that begin with its name, as `granite.py` does `granitemoe`, unless one
with a longer name fits.
"""

import importlib
import pkgutil
from typing import Any

from rl.models.families.base import Family, Obstacle

__all__ = ["Family", "Obstacle", "family_of"]


def family_of(config: Any) -> Family:
    """For a transformers configuration. A model that also takes images is of its text model's family."""
    config = config.get_text_config()
    model_type = config.model_type.replace("-", "_")
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]
    fitting = [name for name in names if model_type.startswith(name)]
    if not fitting:
        return Family(config)
    return _defined_in(f"{__name__}.{max(fitting, key=len)}")(config)


def _defined_in(module: str) -> type[Family]:
    members = vars(importlib.import_module(module)).values()
    families = [member for member in members if isinstance(member, type) and issubclass(member, Family)]
    # It may also import another family, to extend that.
    own = [family for family in families if family.__module__ == module]
    if len(own) != 1:
        raise TypeError(f"{module} must define one subclass of Family, but defines {len(own)}.")
    return own[0]
