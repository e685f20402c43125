"""For unit tests of environments and graders. Nothing here needs a model."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rl.core.api import Env, traits_of
from rl.core.concurrency import run_to_completion
from rl.core.forms import ReplyForm
from rl.core.tool_calls import ToolCall
from rl.core.types import Call, Episode, Message, Reply, Score, Task
from rl.rollout.grading.verdict import read_scores

__all__ = ["ScriptedPolicy", "grade", "play", "tool_call"]

Script = str | Iterable[str | Reply] | Callable[[list[Message]], str | Reply]


class ScriptedPolicy:
    """Replies from a script: one text every time, a list in order, or a function of the messages."""

    def __init__(self, script: Script) -> None:
        self._script = script if isinstance(script, str) or callable(script) else iter(script)
        self.calls: list[Call] = []

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        train: bool = True,
        form: ReplyForm | None = None,
    ) -> Reply:
        """A `form` that a harness demands is not enforced, since the script says what the reply is."""
        script = self._script
        said = script if isinstance(script, str) else script(messages) if callable(script) else next(script, None)
        if said is None:
            raise AssertionError(f"The script has {len(self.calls)} replies, but the environment asked for another.")
        if isinstance(said, str):
            said = Reply(said, context_tokens=self.count_tokens(messages), sampled_tokens=len(said) // 4 + 1)
        reply = dataclasses.replace(said, tools=tools)
        self.calls.append(Call(**vars(reply), messages=copy.deepcopy(list(messages)), train=train))
        return reply

    def count_tokens(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> int:
        """With no tokenizer, four characters count as a token."""
        return len(str(messages)) // 4


def tool_call(name: str, /, **arguments: Any) -> str:
    """The text of a call, for a script. Several joined together are parallel calls."""
    return ToolCall(name, arguments).text


def play(env: Env, task: Task, script: Script) -> Episode:
    """One episode with a scripted policy. The environment's errors are raised."""
    policy = ScriptedPolicy(script)
    info = run_to_completion(env.run(copy.deepcopy(task), policy))
    return Episode(task, policy.calls, info or {})


def grade(grader: Callable[..., Any], episode: Episode, **options: Any) -> Score:
    """Calls any kind of grader on one episode, in this process. Its errors are raised."""
    group = traits_of(grader).group
    result = grader([episode] if group else episode, **options)
    return read_scores(run_to_completion(result) if inspect.iscoroutine(result) else result, 1, group)[0]
