"""Sums that are too long to do in one's head."""

import ast
import math
import operator
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import rl

from .generated import draws
from .shell import observe
from .tools import Tools

_MAX_BITS = 10_000  # The calculator runs on the event loop, so nothing may take long.
_MAX_CHARACTERS = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "round": round, "sqrt": math.sqrt, "log": math.log}


async def calculator(expression: str) -> str:
    """Evaluates arithmetic such as (3 + 4) * 2**5 / sqrt(2)."""
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"an expression may have {_MAX_CHARACTERS} characters.")
    value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            value = Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            first, second = _evaluate(left), _evaluate(right)
            if isinstance(sign, ast.Pow) and (_bits(first) - 1) * abs(second) > _MAX_BITS:
                raise ValueError("the number is too large.")
            value = Fraction(_OPERATORS[type(sign)](first, second))
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            value = Fraction(_FUNCTIONS[name](_evaluate(argument)))
        case _:
            raise ValueError(f"only numbers, + - * / // % ** and {', '.join(_FUNCTIONS)} are known.")
    if _bits(value) > _MAX_BITS:
        raise ValueError("the number is too large.")
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


@dataclass
class ToolMath(Tools):
    """Maths with a calculator, or with Python in the sandbox. Without `train` or `eval`, the problems are generated."""

    replayable = True

    tool: Literal["calculator", "python"] = "calculator"
    sandbox: str | dict[str, Any] = "bubblewrap"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sandbox = rl.Sandbox.load(self.sandbox) if self.tool == "python" else None
        if self._sandbox and self.sandbox != "bubblewrap":  # Another may let a program change the world outside.
            self.replayable = False

    def read(self, split: str, reading: Any) -> Iterator[rl.Task]:
        if self.train or self.eval:
            yield from super().read(split, reading)
            return
        for name, draw in draws(split, self.seed):
            first, second, third = (draw.randrange(100, 100_000) for _ in range(3))
            expression = f"{first} * {second} - {third}"
            question = f"What is {expression}? Give the result in \\boxed{{}}."
            row = {"question": question, "expression": expression, "answer": str(first * second - third)}
            yield self.task(rl.Layout(name, row))

    @asynccontextmanager
    async def setup(self, scene: rl.Scene) -> AsyncIterator[None]:
        sandbox = self._sandbox

        async def python(code: str) -> str:
            """Runs a Python program, and gives what it prints. Nothing is kept between calls."""
            assert sandbox
            async with sandbox.session() as session:
                return await observe(session, ["python3", "-I", "-"], self.tool_timeout_s, code)

        scene.tools.append(python if sandbox else calculator)
        yield
