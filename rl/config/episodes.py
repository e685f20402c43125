"""The recipe's keys for episode files."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from rl.config.section import Section


class EpisodesConfig(Section):
    """The episodes that a run keeps on disk. See docs/runs.md."""

    format: Literal["full", "compact"] = "full"
    """With `full`, each call holds its whole context. With `compact`, it holds only what it adds to earlier calls,
    which is far smaller for agents. `rl.load_run` reads both alike.
    """
    keep: Literal["all", "trained", "failed", "none"] = "all"
    """Which groups of training episodes are written: `trained` leaves out dropped groups, and `failed` keeps only
    groups in which something failed. Held-out episodes are always written.
    """
    max_groups: PositiveInt | None = None
    """The most groups that are written for a step. Those in which something failed come first."""
    token_metrics: NonNegativeInt = 65536
    """For how many trained tokens of a step the advantage, the entropy and the learner's log-probability are written
    to `token_metrics/`. Episodes are taken whole, until this many are reached. 0 writes none.
    """
