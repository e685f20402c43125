"""The episode store's wait for its writer. tests/e2e/test_episode_store.py has the rest, on Ray."""

import asyncio
from types import SimpleNamespace

import pytest

from rl.config.episodes import EpisodesConfig
from rl.core.errors import RunError
from rl.orchestrator import episode_store


def test_a_writer_that_never_starts_is_named_with_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr(episode_store, "START_TIMEOUT_S", 0.01)
    supervisor = SimpleNamespace(keep=lambda *_: asyncio.get_running_loop().create_future())
    with pytest.raises(RunError, match=r"did not start(.|\n)*logs/writer-0.log"):
        asyncio.run(episode_store.EpisodeStore(supervisor, EpisodesConfig(), tmp_path, print).start())
