"""The one table of the names that data sets give their columns."""

import functools
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

_CHATS = ("messages", "conversations", "conversation")

COLUMNS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "chat": _CHATS,
        "prompt": (
            *_CHATS,
            *("prompt", "question", "problem", "instruction", "input", "query", "text"),
            *("question_content", "problem_statement", "problem_description", "description", "ctx"),
        ),
        "input": ("input",),
        "system": ("system", "system_prompt", "system_message"),
        "history": ("history",),
        "context": ("context", "passage", "article", "document", "story", "paragraph", "body"),
        "choices": ("choices", "options", "answer_choices", "endings"),
        "starter_code": ("starter_code",),
        "tools": ("tools", "functions"),
        "answer": (
            *("answer", "final_answer", "ground_truth", "expected_answer", "correct_answer", "answers", "target"),
            *("label", "gold", "reference", "expected", "expected_output", "solution", "output", "response"),
            *("completion", "answerkey", "answer_key", "answer_index", "golden_answers", "correct", "cop"),
        ),
        "completion": ("completion", "response", "output", "solution", "answer", "target", "answers", "answerkey"),
        "reasoning": ("reasoning_content", "reasoning", "thinking", "thought", "chain_of_thought", "complex_cot"),
        "chosen": ("chosen", "chosen_response", "response_chosen"),
        "rejected": ("rejected", "rejected_response", "response_rejected"),
        "steps": ("steps", "completions"),
        "tests": (
            *("test", "test_list", "challenge_test_list", "tests", "test_code", "unit_tests", "test_cases"),
            *("input_output", "assert_case", "functional", "pytest"),
        ),
        "cases": (
            *("verification_info", "official_tests", "public_tests", "private_tests", "generated_tests"),
            *("public_test_cases", "private_test_cases"),
        ),
        "test_setup": ("test_imports", "test_setup_code"),
        "entry_point": ("entry_point",),
        "program": ("canonical_solution", "code", "solution", "solutions", "gold_standard_solution"),
        "instructions": ("instruction_id_list", "kwargs"),
    }
)
"""For each part of a row, the columns that may hold it. The first that has a value counts, except among tests."""

REPLY_TO = {"prompt": ("completion", "response"), "question": ("answer",), "instruction": ("output",)}
"""Where a row has several replies, the one that goes with its prompt's column."""

LETTERED_CHOICES = tuple(
    tuple(form.format(letter) for letter in "abcdefghij") for form in ("{}", "option_{}", "choice_{}", "op{}")
)
"""A column for each option, as in C-Eval and MedMCQA."""

PART_OF_A_PROMPT = frozenset(
    {
        *(
            name
            for part in ("system", "history", "context", "choices", "starter_code", "tools")
            for name in COLUMNS[part]
        ),
        *(
            "input",
            "question",
            "instruction",
            "premise",
            "hypothesis",
            "contexts",
            "documents",
            "table",
            "schema",
            "hint",
        ),
    }
)
"""A row is probably misread if one of these goes unused."""

NUMBERED_CHOICE = re.compile(r"(answer|option|choice|ending|sol)_?[a-e0-4]")
"""Such options are not listed, since data sets differ in whether their labels count from 0 or from 1."""


@functools.lru_cache(maxsize=4096)
def column_name(name: object) -> str:
    """`Final Answer` and `final-answer` are both `final_answer`."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def present(row: Mapping[str, Any]) -> str:
    """The columns that have a value, each under one name."""
    names = {column_name(name): name for name in reversed(list(row)) if not is_blank(row[name])}
    return ", ".join(name for name in row if names.get(column_name(name)) == name) or "none"
