"""A grader for what the environment found out itself."""

import rl


@rl.grader
async def info(episode: rl.Episode, *, key: str = "success") -> float:
    """A number or truth value that the environment returned, such as `success`. 0 if it ran out of context first."""
    if not episode.info:
        return 0.0
    if not isinstance(value := episode.info.get(key), int | float):
        numbers = ", ".join(name for name, found in episode.info.items() if isinstance(found, int | float))
        raise rl.UserError(f"it reads the number info.{key}, but this episode has: {numbers or 'none'}")
    return float(value)
