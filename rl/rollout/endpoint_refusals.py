"""What a hosted API means by an error. The status alone does not say, and providers word the rest differently."""

import re
from dataclasses import dataclass

from pydantic import BaseModel, Field, ValidationError

_SETTINGS = "max_completion_tokens|max_tokens|temperature|top_p|top_k|stop"
_QUOTED_SETTING = re.compile(rf"""['"`]({_SETTINGS})['"`]|\b(max_completion_tokens|max_tokens)\b""")
_UNSUPPORTED = re.compile(r"unsupported|not support", re.IGNORECASE)
_DISPENSABLE = ("max_tokens", "temperature", "top_p", "stop")

_CONTEXT = re.compile(r"context.(length|window|size|limit)", re.IGNORECASE)
_TOO_LONG = re.compile(r"too (long|large)|maximum.{0,20}(length|tokens)", re.IGNORECASE)
_WINDOW = re.compile(r"maximum context length is\s+(\d+)")
_PROMPT_TOKENS = re.compile(r"(\d+) in the messages,|request has (\d+) input tokens")

# Not the word "quota": Google says "You exceeded your current quota" of a limit for each minute too.
_UNPAID = re.compile(r"insufficient_quota|billing_not_active|billing_hard_limit_reached|credit balance is too low")


class _Error(BaseModel):
    """The fields of OpenAI's error object that say what is wrong with a request."""

    message: str
    param: str | None = Field(None, coerce_numbers_to_str=True)


class _Body(BaseModel):
    """An error response in OpenAI's form."""

    error: _Error


@dataclass(frozen=True)
class Refusal:
    """An error response. `text` is all of its body, which is also the `message` unless it is in OpenAI's form."""

    status: int
    text: str
    message: str
    param: str | None = None

    @classmethod
    def read(cls, status: int, text: str) -> "Refusal":
        try:
            error = _Body.model_validate_json(text).error
        except ValidationError:
            return cls(status, text, text)
        return cls(status, text, error.message, error.param)

    @property
    def _is_invalid(self) -> bool:
        return self.status in (400, 422)

    @property
    def setting(self) -> str | None:
        """The sampling parameter that it objects to. Proxies pass on the message, but often not `param`."""
        if not self._is_invalid:
            return None
        if self.param:
            return self.param if re.fullmatch(_SETTINGS, self.param) else None
        # A message may go on to quote the request, with all its parameters.
        named = _QUOTED_SETTING.search(self.message.partition('"messages"')[0].partition("'messages'")[0])
        return (named[1] or named[2]) if named else None

    @property
    def unsupported(self) -> str | None:
        """A parameter that this model does not take, and that a request can do without."""
        return self.setting if self.setting in _DISPENSABLE and _UNSUPPORTED.search(self.message) else None

    @property
    def room(self) -> int | None:
        """How long a reply may be, where the prompt fits the context but the longest reply would not."""
        window, prompt = _WINDOW.search(self.message), _PROMPT_TOKENS.search(self.message)
        if not (self._is_invalid and window and prompt):
            return None
        left = int(window[1]) - int(prompt[1] or prompt[2])
        return left if left > 0 else None

    @property
    def is_overflow(self) -> bool:
        if self.status == 429:  # One request is more than a whole minute's tokens, so it will never be let in.
            return "Request too large" in self.message
        if not self._is_invalid:
            return self.status == 413
        return bool(_CONTEXT.search(self.text) or (_TOO_LONG.search(self.message) and not self.setting))

    @property
    def is_unpaid(self) -> bool:
        return self.status == 402 or (self.status < 500 and bool(_UNPAID.search(self.text)))

    @property
    def is_lasting(self) -> bool:
        """Whether waiting cannot help, whatever the status suggests."""
        return self.is_unpaid or self.is_overflow
