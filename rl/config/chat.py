"""The keys that decide how a model's conversations are written and read."""

from typing import Any, Literal

from pydantic import field_validator

from rl.config.section import Section, Use
from rl.core.plugins import registered

_SHIPPED = ("auto", "tokenizer", "builtin", "derived")


class ParserConfig(Use):
    """A plugin that reads reasoning and tool calls out of a reply, with its options."""

    kind = "parser"


class ChatConfig(Section):
    """Shared by the policy and by frozen models."""

    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the model's chat template, such as `{enable_thinking: false}`."""
    parser: Literal["auto", "tokenizer", "builtin", "derived"] | ParserConfig = "auto"
    """What reads reasoning and tool calls out of a reply. `auto` takes the first that reads back what the chat template
    writes. See docs/models.md.
    """
    tools_as_text: bool = False
    """Writes schemas, calls and results as plain text in the Hermes format, even if the chat template has its own."""

    @field_validator("parser", mode="before")
    @classmethod
    def _parser_by_name(cls, value: Any) -> Any:
        use = value.get("use") if isinstance(value, dict) else value
        if use in _SHIPPED and value in (use, {"use": use}):
            return use
        if not (isinstance(use, str) and (":" in use or use.startswith("<") or use in registered("parser"))):
            raise ValueError(f"Use one of {', '.join(_SHIPPED)}, or file.py:name for a parser of your own")
        return value
