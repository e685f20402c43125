"""Skill files: written instructions that go into the system prompt."""

from pathlib import Path

import rl


def read_skills(paths: list[Path] | Path | None) -> str:
    """A folder stands for its Markdown files, at any depth."""
    texts = []
    for path in paths if isinstance(paths, list) else filter(None, [paths]):
        files = sorted(path.rglob("*.md")) if path.is_dir() else [path]
        if not files:
            raise rl.UserError(f"skills: {path} has no .md files.\nAdd some, or name the files themselves.")
        texts += [rl.read_text(file).strip() for file in files]
    return "\n\n".join(filter(None, texts))


def with_system(messages: list[rl.Message], text: str) -> list[rl.Message]:
    """The messages with `text` at the end of their system prompt, which is added if there is none."""
    if not text:
        return messages
    opening = messages[:1] if messages[0]["role"] == "system" else []
    content = "\n\n".join([*(message["content"] for message in opening), text])
    return [{"role": "system", "content": content}, *messages[len(opening) :]]
