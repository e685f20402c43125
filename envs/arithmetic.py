"""Generated sums, differences and products."""

import hashlib
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

import rl

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@dataclass
class Arithmetic(rl.Env):
    """Asks `What is 17 * 4?` for every pair of operands up to the limits. The column `answer` has the result."""

    max_left: Annotated[int, Field(ge=1, le=1000)] = 30
    max_right: Annotated[int, Field(ge=1, le=1000)] = 12
    operators: Annotated[str, Field(pattern=r"^[-+*]+$")] = "+-*"
    eval_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    prompt: Annotated[str, Field(pattern=r"\{expression\}")] = "What is {expression}?"

    def tasks(self, split: str) -> Iterator[rl.Task]:
        operands = itertools.product(range(1, self.max_left + 1), range(1, self.max_right + 1))
        for (left, right), symbol in itertools.product(operands, dict.fromkeys(self.operators)):
            if self._is_held_out(left, symbol, right) == (split == "eval"):
                expression = f"{left} {symbol} {right}"
                content = self.prompt.replace("{expression}", expression)
                data = {"expression": expression, "answer": str(_OPERATORS[symbol](left, right))}
                yield rl.Task(expression, [{"role": "user", "content": content}], data)

    def _is_held_out(self, left: int, symbol: str, right: int) -> bool:
        # Sorted, so that 3 + 4 and 4 + 3 fall on the same side.
        digest = hashlib.sha256(f"{min(left, right)}{symbol}{max(left, right)}".encode()).digest()
        return int.from_bytes(digest[:4]) / 2**32 < self.eval_share
