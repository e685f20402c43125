"""The recipe's keys for episode files."""

from rl.config.section import Section


class EpisodesConfig(Section):
    """The episodes that a run keeps on disk. See docs/runs.md."""
