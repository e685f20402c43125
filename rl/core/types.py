"""Tasks, episodes and scores: what environments, graders and the learner exchange."""

import copy
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import xxhash

from rl.core.errors import Crash, MissingColumn
from rl.core.kept_sets import KeptSets
from rl.core.tool_calls import ParsedReply, ToolCall
from rl.core.transcript import LIST_FIELDS, CallView, Transcript

Message = dict[str, Any]
"""A chat message in OpenAI's form, such as `{"role": "user", "content": "Hello"}`."""
FinishReason = Literal["stop", "length"]

THINK, END_THINK = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""Where a message may hold its reasoning. Inflight writes the first."""


class Row(dict[str, Any]):
    """A task's data. A missing column is reported with the columns that exist."""

    def __missing__(self, key: str) -> Any:
        raise MissingColumn(f"it reads the column {key!r}, but this row has: {', '.join(self) or 'none'}")


@dataclass
class Task:
    """One problem. `id` is stable across runs, and `data` is never shown to the policy.

    `origin` says where the task came from, such as a file and line, for error messages.
    """

    id: str
    messages: list[Message]
    data: dict[str, Any] = field(default_factory=dict)
    origin: str = field(default="", compare=False)
    tools: list[dict[str, Any]] | None = field(default=None, kw_only=True)
    """Schemas that an environment without its own `run` offers to the policy. No call is run."""

    def __post_init__(self) -> None:
        self.id = str(self.id)
        self.data = Row(self.data)
        if isinstance(self.messages, str):
            self.messages = [{"role": "user", "content": self.messages}]

    @property
    def place(self) -> str:
        return self.origin or f"task {self.id}"


@dataclass
class Reply:
    """What the policy wrote. `text` is all of it, less the token or string that stopped it."""

    text: str
    finish_reason: FinishReason = "stop"
    opened_reasoning: bool = False
    """Whether the chat template had already opened the reasoning when the reply began."""
    tools: list[dict[str, Any]] | None = None
    """The schemas that were offered. Without any, no text counts as a call."""
    context_tokens: int = 0
    sampled_tokens: int = 0
    parsed: dict[str, Any] | None = field(default=None, kw_only=True, repr=False)
    """Set by Inflight where the model's own parser reads `text` differently from the one for any model."""

    def _parts(self, tools: list[dict[str, Any]] | None) -> ParsedReply:
        if self.parsed:
            return ParsedReply.from_json(self.parsed)
        # The one import that points upwards: a reply that is made from bare text must know every family's format.
        from rl.models.parsing.builtin import BuiltinParser

        return BuiltinParser().read(self.text, self.opened_reasoning, tools)

    @property
    def reasoning(self) -> str:
        return self._parts(None).reasoning

    @property
    def completion(self) -> str:
        """The reply without its reasoning."""
        return self._parts(None).completion

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls outside its reasoning, also those that are malformed."""
        return self._parts(self.tools).calls if self.tools else []

    @property
    def message(self) -> Message:
        """The message to append when the conversation goes on. Tool calls are in OpenAI's form.

        Reasoning is in `reasoning_content`, except that a reply without calls keeps `<think>` tags in its text.
        """
        parts = self._parts(self.tools)
        calls = [call.to_json() for call in parts.calls if not call.error]
        is_closed_by_tag = END_THINK in self.text and END_THINK not in parts.reasoning + parts.completion
        if not calls and (is_closed_by_tag or self.text.lstrip().startswith(THINK)):
            return {"role": "assistant", "content": THINK * self.opened_reasoning + self.text}
        message: Message = {"role": "assistant", "content": parts.content if calls else parts.completion}
        if calls:
            message["tool_calls"] = calls
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        return message


REPLY_FIELDS = tuple(own.name for own in fields(Reply))
_attributes = vars(Reply)["__dict__"].__get__  # Like `vars`, but it leaves a call's unread lists unmade.


@dataclass(kw_only=True)
class Call(Reply):
    """A reply with the record of how it was sampled: one log-probability and version per sampled id.

    The calls of an episode share their tokens and messages. Each list is made when it is first read.
    """

    __slots__ = ("_view",)  # So that `vars` gives only the fields.

    messages: list[Message]
    context_ids: list[int] = field(default_factory=list)
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    train: bool = True

    @classmethod
    def of_view(cls, view: CallView, **others: Any) -> "Call":
        """For Inflight's own use. `others` are all the fields that are not lists."""
        call = cls.__new__(cls)
        call.__setstate__(others | {"_view": view})
        return call

    @property
    def view(self) -> CallView:
        """For Inflight's own use: its tokens as arrays. A call that was given lists gets a transcript of its own."""
        return self._intact_view() or _view_of_lists(self, kept_sets_of(self))

    def _intact_view(self) -> CallView | None:
        """None if it has no view, or one of the lists has been changed since it was read."""
        stored, view = _attributes(self), getattr(self, "_view", None)
        if view is None or any(stored[name] != getattr(view, name)() for name in stored.keys() & LIST_FIELDS):
            return None
        return view

    if not TYPE_CHECKING:  # Type checkers would accept any misspelt attribute.

        def __getattr__(self, name):
            view = getattr(self, "_view", None) if name in LIST_FIELDS else None
            if view is None:
                raise AttributeError(f"'Call' object has no attribute {name!r}", name=name, obj=self)
            value = getattr(view, name)()
            # A plugin that edits one call's messages must not change those of the others.
            setattr(self, name, copy.deepcopy(value) if name == "messages" else value)
            return getattr(self, name)

        @property
        def __dict__(self):
            stored = _attributes(self)
            if not stored.keys() >= set(LIST_FIELDS):
                whole = {own.name: getattr(self, own.name) for own in fields(self)} | stored
                stored.clear()
                stored.update(whole)
            return stored

    def __getstate__(self) -> dict[str, Any]:
        view = self.view if kept_sets_of(self) else self._intact_view()  # Only a view can carry those.
        if view is None:
            return vars(self)
        return _other_fields(self) | {"_view": view}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


def kept_sets_of(call: Call) -> KeptSets | None:
    """They outlast a plugin's changes to any list but the sampled ids, since without them the gradient is biased."""
    view: CallView | None = getattr(call, "_view", None)
    if view is None or view.sample.kept is None:
        return None
    was_read = "sampled_ids" in _attributes(call)
    return None if was_read and call.sampled_ids != view.sampled_ids() else view.sample.kept


def with_kept_sets(call: Call, kept: KeptSets | None) -> Call:
    """For a call that was made from lists."""
    return Call.of_view(_view_of_lists(call, kept), **_other_fields(call)) if kept else call


def _view_of_lists(call: Call, kept: KeptSets | None) -> CallView:
    return Transcript().add_lists(**{name: getattr(call, name) for name in LIST_FIELDS}, kept=kept)


def _other_fields(call: Call) -> dict[str, Any]:
    return {name: value for name, value in _attributes(call).items() if name not in LIST_FIELDS}


@dataclass
class Span:
    """Credit for characters `start` to `end` of one call's `text`. By default, all of the last call."""

    value: float
    start: int = 0
    end: int | None = None
    call: int = -1


@dataclass
class Score:
    """A grader's verdict. `value` is None if the grader failed, and `error` then says why."""

    value: float | None
    error: str | None = None
    parts: dict[str, float] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    applies: bool = True
    crash: Crash | None = field(default=None, compare=False, repr=False, kw_only=True)
    """Set by Inflight where the grader raised an error, stalled or died."""

    @classmethod
    def not_applicable(cls) -> "Score":
        """Adds nothing to the reward, closes no gate, and is left out of the grader's mean."""
        return cls(0.0, applies=False)


@dataclass
class Episode:
    """One try at a task: every call to the policy, and the `info` that the environment returned."""

    task: Task
    calls: list[Call] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    out_of_context: bool = False
    """Whether the episode ended because the conversation no longer fitted."""

    @classmethod
    def from_text(cls, task: Task, text: str) -> "Episode":
        """An episode of one reply with no tokens, for trying a grader."""
        return cls(task, [Call(text, messages=task.messages)])

    @property
    def _last(self) -> Call:
        # An untrained call, such as a simulated user's turn, is not the answer.
        calls = [call for call in self.calls if call.train] or self.calls
        return calls[-1] if calls else Call("", messages=self.task.messages)

    @property
    def messages(self) -> list[Message]:
        """The last call's conversation, with its reply."""
        return [*self._last.messages, self._last.message] if self.calls else list(self.task.messages)

    @property
    def completion(self) -> str:
        """The last reply without its reasoning, unless the environment returned a `completion` of its own."""
        own = self.info.get("completion")
        return own if isinstance(own, str) else self._last.completion

    @property
    def reasoning(self) -> str:
        return self._last.reasoning

    @property
    def truncated(self) -> bool:
        return self.out_of_context or self._last.truncated


class Draw(NamedTuple):
    """One use of a task. The ledger accounts for each draw once."""

    env: str
    task: str
    epoch: int


class Outcome:
    """What became of an episode. A `Rollout` has the episode too, and the driver's summary of one does not."""

    error: str | None
    infrastructure_failed: bool
    scores: dict[str, Score]
    lost: bool
    crash: Crash | None
    tool_crashes: dict[str, Crash]

    @property
    def failure(self) -> str | None:
        """Why the episode has no reward, or None if it has one."""
        if self.infrastructure_failed:
            return self.error if self.lost else f"the environment failed: {self.error}"
        for name, score in self.scores.items():
            if score.value is None:
                return f"grader {name} failed: {score.error}"
        return None


@dataclass
class Rollout(Outcome):
    """An episode with what became of it. `error` is the environment's, if it raised one."""

    episode: Episode
    error: str | None = None
    infrastructure_failed: bool = False
    scores: dict[str, Score] = field(default_factory=dict)
    lost: bool = False
    """Whether it went down with a worker, so that there is no episode."""
    crash: Crash | None = None
    """The details of `error`."""
    tool_crashes: dict[str, Crash] = field(default_factory=dict)
    """By tool, the first error that it raised. The policy saw that as the tool's result."""

    @property
    def place(self) -> str:
        return self.episode.task.place

    @property
    def truncated(self) -> bool:
        return self.episode.truncated

    @property
    def tool_counts(self) -> tuple[int, int]:
        """The tool calls that an `AgentEnv` counted, and those of them that failed."""
        calls, errors = self.episode.info.get("tool_calls"), self.episode.info.get("tool_errors")
        return (calls, errors) if isinstance(calls, int) and isinstance(errors, int) else (0, 0)

    @property
    def trained_calls(self) -> list[Call]:
        return [call for call in self.episode.calls if call.train]

    @property
    def versions(self) -> set[int]:
        """The versions that sampled its trained tokens."""
        return {version for call in self.trained_calls for version, _ in call.view.sample.versions}

    @property
    def tokens(self) -> int:
        return sum(call.view.sample.tokens for call in self.trained_calls)


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on `parts` alone, in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1
