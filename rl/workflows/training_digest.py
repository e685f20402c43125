"""Telling whether a stage would make the same weights of the same batches as it did before it was interrupted."""

from collections.abc import Iterator
from typing import Any

from rl.core.types import derive_seed
from rl.models.files import ModelFiles
from rl.trainer.prepared import Prepared
from rl.workflows.pipeline.outdated import is_operational
from rl.workflows.resuming import plugin_digests

_ONLY_RECORDS = ("run_dir", "eval", "episodes", "checkpoint", "callbacks")


def training_digest(prepared: Prepared, resolved: dict[str, Any]) -> str:
    """`resolved` is the recipe as it is stored, so a new API key is no change."""
    sections = {name: section for name, section in resolved.items() if name not in _ONLY_RECORDS}
    settings = {key: value for key, value in _leaves(sections) if not is_operational(key)}
    models = [_identity(files) for files in (prepared.model, prepared.critic_model, prepared.teacher) if files]
    return f"{derive_seed(settings, plugin_digests(prepared.recipe), models):x}"


def _leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in sorted(section.items()):
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _identity(files: ModelFiles) -> object:
    """A folder's weights can be replaced under the same name, and are too large to read for this."""
    if files.revision:
        return files.revision
    statuses = ((path.name, path.stat()) for path in sorted(files.folder().iterdir()) if path.is_file())
    return [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]
