"""Finding the program in a reply. A reply is never parsed outside the sandbox."""

import re
from collections.abc import Sequence

_FENCE = re.compile(r"( *)```+[ \t]*([\w+#-]*)\s*")
_PYTHON = ("", "py", "python", "python3")


def find_code(reply: str, functions: Sequence[str] = ()) -> str:
    """The last block that defines one of the functions. Failing that, the last block, or else the whole reply."""
    blocks = _blocks(reply) or [reply]
    return ([block for block in blocks if _defines(block, functions)] or blocks)[-1]


def sources(reply: str, stub: str, functions: Sequence[str]) -> list[str]:
    """What to run, in order. The stub comes first, for the imports and helpers that the prompt showed."""
    code = find_code(reply, functions)
    lines = (line for line in code.split("\n") if line.strip() and not line.startswith("#"))
    is_body = next(lines, "").startswith((" ", "\t"))
    if stub and is_body:
        return [stub + code]
    return [stub, code.lstrip(" ")]


def _defines(code: str, functions: Sequence[str]) -> bool:
    return any(re.search(rf"^(def {re.escape(name)}\b|{re.escape(name)} *=)", code, re.M) for name in functions)


def _blocks(reply: str) -> list[str]:
    """Blocks marked as Python, or else unmarked ones. The last may be unclosed."""
    blocks: list[tuple[str, list[str]]] = []
    before: list[str] = []
    indent: str | None = None  # Of the open fence.
    for line in reply.replace("\r\n", "\n").split("\n"):
        fence = _FENCE.fullmatch(line)
        if indent is None and fence:
            indent = fence[1]
            blocks.append((fence[2].lower(), []))
        elif indent is None and line.rstrip().endswith("```python"):
            indent = ""
            blocks.append(("python", []))
        elif indent is not None and fence and not fence[2] and len(fence[1]) < len(indent) + 4:
            indent = None
        elif indent is not None:
            blocks[-1][1].append(line.removeprefix(indent))
        elif not blocks:
            before.append(line)
    if indent is not None and len(blocks) == 1 and not blocks[0][0] and "".join(before).strip():
        return ["\n".join(before)]  # A lone bare fence closes a block that the prompt opened.
    usable = [(language, "\n".join(lines)) for language, lines in blocks if language in _PYTHON]
    return [code for language, code in usable if language] or [code for _, code in usable]
