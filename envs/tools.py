"""Your rows, with your tools."""

from dataclasses import dataclass

import rl

from .dataset import Dataset


@dataclass
class Tools(rl.AgentEnv, Dataset):
    """Tasks as in `dataset`, played with the functions in `tools` and the servers in `mcp`."""

    def __post_init__(self) -> None:
        rl.AgentEnv.__post_init__(self)
        Dataset.__post_init__(self)
