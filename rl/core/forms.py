"""What a caller may demand of a reply."""

from dataclasses import dataclass

from rl.core.tool_calls import Schema


@dataclass(frozen=True)
class ReplyForm:
    """After any reasoning, the reply is either an answer that fits `schema`, or one call to one of `tools`."""

    schema: Schema | None = None
    """Without one, the reply must be a call."""
    tools: tuple[str, ...] = ()


class UnsupportedForm(ValueError):
    """No grammar can be made for a form, or it is too complex to follow."""
