"""Finding the program in a reply. A reply is never parsed outside the sandbox."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_FENCE = re.compile(r"([ \t]*)(```+|~~~+)(.*)")
_FENCE_AFTER_PROSE = re.compile(r"(?<!`)(```+)(?=[ \t]?py|\s*$)", re.I)
_PYTHON = re.compile(r"[\s{.]*(?:language-)?(?:i?python|pypy|py)[\d.]*(?![a-z])|\s*[\w/-]+\.py\b", re.I)
_CODE_AFTER_LABEL = re.compile(r"\s+(?=(?:def|class|import|from|for) |[\w.]+\(|\w+ = )")
_TAGGED = re.compile(r"<(code|answer|solution|python)>|\[(PYTHON)\]")
_READS = re.compile(r"\binput\s*\(|\bstdin\b|\bopen\(0|\bread\(0")
_WRITES = re.compile(r"\bprint\s*\(|\bstdout\b")
_TRANSCRIPT = re.compile(r"\s*(>>>|\$|python3?|echo) ")
_IMPORT = re.compile(r"import [\w., ]+|from [\w.]+ import [\w*, ]+")


@dataclass
class _Block:
    label: str
    fence: str = "```"
    indent: str = ""
    lines: list[str] = field(default_factory=list)
    is_open: bool = True

    def add(self, line: str) -> None:
        fence = _FENCE.fullmatch(line)
        # A deeper fence belongs to a docstring.
        if fence and fence[2].startswith(self.fence) and len(fence[1]) < len(self.indent) + 4:
            self.is_open = False
            return
        code, found, rest = line.partition(self.fence)
        in_text = code.count('"') % 2 or code.count("'") % 2 or ("#" in code and rest.strip())
        if found and code.strip() and not in_text and self.fence not in rest:
            self.is_open, line = False, code
        self.lines.append(line.removeprefix(self.indent))


def find_code(reply: str, names: Sequence[str] = ()) -> str:
    """The last block that defines each name. For a whole program, the last that reads input, or else prints."""
    blocks = _blocks(reply) or [_untagged(reply)]
    blocks = [block for block in blocks if not _TRANSCRIPT.match(block)] or blocks
    chosen = {_last(blocks, _definition(name)) for name in names} - {-1}
    if not names:
        chosen = ({_last(blocks, _READS)} - {-1}) or ({_last(blocks, _WRITES)} - {-1})
    if not chosen:
        return blocks[-1]
    chosen |= {index for index in range(min(chosen)) if _only_imports(blocks[index])}
    return "\n".join(blocks[index] for index in sorted(chosen))


def sources(reply: str, stub: str, names: Sequence[str]) -> list[str]:
    """What to run, in order. The stub comes first, for the imports and helpers that the prompt showed."""
    code = find_code(reply, names)
    lines = (line for line in code.split("\n") if line.strip() and not line.startswith("#"))
    is_body = next(lines, "").startswith((" ", "\t"))
    if stub and is_body:
        return [stub + code]
    return [stub, code.lstrip(" ")]


def _definition(name: str) -> re.Pattern[str]:
    return re.compile(rf"^((async def|def|class) {re.escape(name)}\b|{re.escape(name)} *=)", re.M)


def _last(blocks: list[str], pattern: re.Pattern[str]) -> int:
    return max((index for index, block in enumerate(blocks) if pattern.search(block)), default=-1)


def _only_imports(block: str) -> bool:
    return all(_IMPORT.fullmatch(line) for line in block.split("\n") if line.strip())


def _untagged(reply: str) -> str:
    """A tag counts only at the start of a line, since a program may hold one in a string."""
    for tag in reversed(list(_TAGGED.finditer(reply))):
        if tag.start() == 0 or reply[tag.start() - 1] == "\n":
            return reply[tag.end() :].partition(f"</{tag[1]}>" if tag[1] else "[/PYTHON]")[0]
    return reply


def _opened(line: str) -> _Block | None:
    if fence := _FENCE.fullmatch(line):
        indent, marker, label = fence.groups()
    elif (late := _FENCE_AFTER_PROSE.search(line)) and _opens_late(line[: late.start()], line[late.end() :]):
        indent, marker, label = "", late[1], line[late.end() :]
    else:
        return None
    block = _Block(label.strip(), marker, indent)
    python = _PYTHON.match(label)
    if python and (gap := _CODE_AFTER_LABEL.match(label, python.end())):
        block.add(label[gap.end() :])
    elif marker in label:  # It opens and closes on this line.
        block.label = ""
        block.add(label)
    return block


def _opens_late(before: str, label: str) -> bool:
    """After prose, a fence opens a block if it is labelled or introduced, and not if it is merely mentioned."""
    python = _PYTHON.match(label)
    if not python:
        return before.rstrip().endswith(":")
    rest = label[python.end() :]
    return bool(re.fullmatch(r" ?\d?\s*|:\S+\s*", rest) or _CODE_AFTER_LABEL.match(rest))


def _blocks(reply: str) -> list[str]:
    """Blocks marked as Python, or else unmarked ones. The last may be unclosed."""
    blocks: list[_Block] = []
    before: list[str] = []
    for line in reply.replace("\r\n", "\n").split("\n"):
        if blocks and blocks[-1].is_open:
            blocks[-1].add(line)
        elif block := _opened(line):
            blocks.append(block)
        elif not blocks:
            before.append(line)
    if len(blocks) == 1 and blocks[0].is_open and not blocks[0].label and "".join(before).strip():
        return ["\n".join(before)]  # A lone bare fence closes a block that the prompt opened.
    marked = [block for block in blocks if _PYTHON.match(block.label)]
    unmarked = [block for block in blocks if block.label.lower() in ("", "code")]
    return ["\n".join(block.lines) for block in marked or unmarked]
