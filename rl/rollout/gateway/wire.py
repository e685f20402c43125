"""What the three APIs have in common on the wire, and what each must provide."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from rl.rollout.gateway.refusal import Refusal, invalid
from rl.rollout.gateway.request import Answer, ModelRequest

M = TypeVar("M", bound=BaseModel)
Part = Literal["reasoning", "content"]
Json = dict[str, Any]
Event = BaseModel | Json | str
"""One of an SDK's types, or what stands for itself."""


def joined(texts: Iterable[str]) -> str:
    """Parts are paragraphs or files. With nothing between them, the last word of one would run into the next."""
    return "\n".join(filter(None, texts))


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = []
    for part in content:
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise ValueError(f"only text is supported, and this has a part of type {str(kind)[:50]}")
        texts.append(text)
    return joined(texts)


def _has_sound_properties(schema: Json) -> Json:
    properties = schema.get("properties", {})
    if not isinstance(properties, dict) or not all(isinstance(one, dict | bool) for one in properties.values()):
        raise ValueError("`properties` must give a schema for each name")
    return schema


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop or []


Text = Annotated[str, BeforeValidator(_text)]
"""A string, or a list of parts with text."""
Parameters = Annotated[Json, AfterValidator(_has_sound_properties)]
Arguments = pydantic.Json[Json] | Json | Literal[""]
Stops = Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=16), BeforeValidator(_listed)]


def read(model: type[M], body: bytes) -> M:
    try:
        return model.model_validate_json(body)
    except pydantic.ValidationError as error:
        # Of a union's faults, the deepest is that of the member that came closest.
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
        place = ".".join(str(step) for step in fault["loc"] if "[" not in str(step)) or "The body"
        raise invalid(f"{place}: {fault['msg']}") from error


def as_json(value: BaseModel | Json) -> Json:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return value


class Writer:
    """Writes one response. It is told the same things whether or not its events are sent."""

    fingerprint: str | None = None
    """The version of the weights, for an API that has a place for it."""

    def begin(self, context_tokens: int) -> Iterator[Event]:
        raise NotImplementedError

    def add(self, choice: int, part: Part, text: str) -> Iterator[Event]:
        """More of a reply's reasoning or content."""
        raise NotImplementedError

    def end(self, answers: list[Answer]) -> Iterator[Event]:
        """Their reasoning and content have been added, and their calls have not."""
        raise NotImplementedError

    def fail(self, refusal: Refusal) -> Iterator[Event]:
        """Instead of `end`, when the status has been sent already."""
        raise NotImplementedError

    def whole(self) -> BaseModel:
        """After `end`."""
        raise NotImplementedError


class Body(BaseModel):
    """The body of one API's request. Fields that do not count are passed over."""

    model: str = "policy"

    def request(self) -> ModelRequest:
        raise NotImplementedError

    def writer(self, serial: str) -> Writer:
        raise NotImplementedError

    @staticmethod
    def response_id(serial: str) -> str:
        raise NotImplementedError
