"""Skill files: written instructions that go into the system prompt."""

from collections.abc import Iterable
from pathlib import Path

import rl


def read_skills(paths: Iterable[Path]) -> str:
    """A folder stands for its Markdown files, at any depth."""
    texts = []
    for path in paths:
        files = sorted(path.rglob("*.md")) if path.is_dir() else [path]
        if not files:
            raise rl.UserError(f"skills: {path} has no .md files.\nAdd some, or name the files themselves.")
        texts += [rl.read_text(file).strip() for file in files]
    return "\n\n".join(filter(None, texts))
