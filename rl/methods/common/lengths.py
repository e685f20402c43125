"""Finding prompts that are too long, before any weights load."""

from rl.core.errors import UserError, describe
from rl.core.types import Task
from rl.models.rendering import Renderer


class LengthCheck:
    """Counts prompts over the limit. A token is at least a byte, so short ones need no tokenizing."""

    def __init__(self, renderer: Renderer, limit: int) -> None:
        self._renderer = renderer
        self._limit = limit
        self._overhead: dict[tuple[str, ...], int] = {}
        self._examples: list[str] = []
        self.count = 0

    def fits(self, task: Task) -> bool:
        if not task.messages:  # The environment writes its own.
            return True
        try:
            roles = tuple([message["role"] for message in task.messages])
            size, is_text = 0, not task.tools
            for message in task.messages:
                is_text = is_text and len(message) == 2 and isinstance(message.get("content"), str)
                size += len(message["content"].encode()) if is_text else 0
            if is_text and roles in self._overhead and size + self._overhead[roles] <= self._limit:
                return True
            text = self._renderer.text(task.messages, task.tools)
        except UnicodeError as error:
            raise UserError(f"{task.place}: the prompt holds half of a Unicode character.\nRemove it.") from error
        except UserError as error:
            raise UserError(f"{task.place}: {error}") from error
        except Exception as error:
            raise UserError(
                f"{task.place}: the model's chat template cannot render these messages: {describe(error)}\n"
                'Give a list of messages such as {"role": "user", "content": "text"}.'
            ) from error
        if is_text:
            self._overhead.setdefault(roles, max(0, len(text.encode()) - size) + 256)
        return self.within(task.place, len(self._renderer.encode(text).ids))

    def within(self, place: str, length: int) -> bool:
        if length > self._limit:
            self.count += 1
            self._examples += [f"{place}: {length:,} tokens"] * (len(self._examples) < 5)
        return length <= self._limit

    def report(self, split: str, noun: str) -> str:
        more = "; ..." if self.count > len(self._examples) else ""
        prompts = f"1 {split} {noun} is" if self.count == 1 else f"{self.count:,} {split} {noun}s are"
        return f"{prompts} longer ({'; '.join(self._examples)}{more}) than the {self._limit:,} tokens that fit"
