"""What a chat template accepts and writes. `probing.py` finds this out, and `adapting.py` acts on it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rl.models.parsing.reasoning import THINK_TAGS, Markers


@dataclass(frozen=True)
class Dialect:
    """The defaults describe a template that takes messages as they are, and knows neither reasoning nor tools."""

    content_parts: bool = False
    """Whether content must be a list of parts, as in some templates of vision models."""
    system: Literal["anywhere", "first", "nowhere"] = "anywhere"
    """Where it takes a system message."""
    developer: bool = True
    """Whether it knows that role."""
    empty_replies: bool = True

    markers: Markers | None = None
    """None if the model does not reason."""
    reasoning_field: str | None = None
    """The key that it reads reasoning from, or `content` for a part of type `thinking`. None if it has to be inline."""
    inline_reasoning: bool = True
    """Whether `<think>` tags in the content give the same text as that field."""
    thinking_on: dict[str, Any] = field(default_factory=dict)
    """The arguments that turn reasoning on, where it is off."""
    answer_tags: tuple[str, str] = ("", "")
    """What it puts before and after an answer."""

    native_calls: bool = False
    """Whether it writes calls and their results. If not, they are spelled out, and the rest does not apply."""
    arguments_as_text: bool = False
    call_ids: Literal["any", "nine_characters", "named"] = "any"
    parallel_calls: bool = True
    text_beside_calls: Literal["kept", "misplaced", "dropped"] = "kept"
    """`misplaced` text comes after the results, where it ends the turn."""
    user_after_result: bool = True
    system_before_result: bool = True
    """Whether the system message is still there when the conversation ends with a tool's result."""
    lists_tools: bool = True
    bare_schemas: bool = True
    """Whether a schema may lack its `{"type": "function", "function": ...}` wrapper."""

    @property
    def inline_markers(self) -> Markers:
        """Any model can be taught to reason in `<think>` tags."""
        return self.markers or THINK_TAGS
