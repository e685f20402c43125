"""The keys that the sections of all actors with a model share."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from rl.config.section import Section


class Placed(Section):
    """What each actor of a role reserves on Ray, besides GPUs."""

    cpus: Annotated[float, Field(ge=0.01)] = 0.25
    """CPUs that each actor reserves on Ray."""
    threads: PositiveInt | None = None
    """Compute threads of each actor. By default the cores divided by the number of actors, and on GPUs at most 4."""
    resources: dict[str, PositiveFloat] = {}
    """Custom Ray resources, such as `{big_node: 1}`, that steer where each actor runs."""
