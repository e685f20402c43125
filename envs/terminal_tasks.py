"""The tasks of `terminal`: read from a folder, or generated."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import rl

from .generated import draws
from .names import PEOPLE

_MAX_BYTES = 8 << 20
_LAYOUT = "Each task is a folder with instruction.md, tests/test.sh and optionally files/. See docs/agents.md."


def as_bytes(files: dict[str, str]) -> dict[str, bytes]:
    return {name: text.encode(errors="surrogateescape") for name, text in files.items()}


def check_image(sandbox: rl.Sandbox, image: str, place: str) -> None:
    try:
        sandbox.check_image(image)
    except rl.UserError as error:
        raise rl.UserError(str(error) if str(error).startswith(place) else f"{place}: {error}") from error


def read_tasks(folder: Path) -> Iterator[rl.Task]:
    """Files travel in the task, so workers need not see the folder."""
    if not folder.is_dir():
        raise rl.UserError(f"{folder} is not a folder.\n{_LAYOUT}")
    found = [folder] if (folder / "instruction.md").exists() else sorted(filter(_is_task, folder.iterdir()))
    if not found:
        raise rl.UserError(f"{folder} holds no tasks.\n{_LAYOUT}")
    for task in found:
        for needed in ("instruction.md", "tests/test.sh"):
            if not (task / needed).is_file() or not rl.read_text(task / needed).strip():
                raise rl.UserError(f"{task / needed} is missing or empty.\n{_LAYOUT}")
        # A script with Windows line endings would fail every episode.
        tests = _files(task / "tests") | {"test.sh": rl.read_text(task / "tests/test.sh")}
        image = rl.read_text(task / "image.txt").strip() if (task / "image.txt").is_file() else None
        if image and image.startswith("."):
            image = str((task / image).resolve())
        data = {"files": _files(task / "files"), "tests": tests, "image": image}
        prompt = rl.read_text(task / "instruction.md").strip()
        yield rl.Task(task.name, [{"role": "user", "content": prompt}], data, str(task))


def _is_task(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith((".", "__"))


def _files(folder: Path) -> dict[str, str]:
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    if sum(path.stat().st_size for path in paths) > _MAX_BYTES:
        raise rl.UserError(f"{folder} holds more than {_MAX_BYTES >> 20} MiB.\nPut large files in a sandbox's image.")
    return {str(path.relative_to(folder)): path.read_bytes().decode(errors="surrogateescape") for path in paths}


def generate_tasks(split: str, seed: int) -> Iterator[rl.Task]:
    for name, draw in draws(split, seed):
        rows = [(draw.choice(PEOPLE[:8]), draw.randrange(1000)) for _ in range(draw.randrange(20, 60))]
        person, source = draw.choice(rows)[0], f"sales-{draw.randrange(10**6)}.csv"
        own = [amount for who, amount in rows if who == person]
        ask, result, solution = draw.choice(
            [
                (f"the number of {person}'s sales", len(own), f"grep -c '^{person},' {source}"),
                (f"{person}'s total", sum(own), f"awk -F, '$1 == \"{person}\" {{s += $2}} END {{print s}}' {source}"),
                ("the largest amount", max(row[1] for row in rows), f"cut -d, -f2 {source} | sort -n | tail -1"),
            ]
        )
        data = {
            "files": {
                source: "".join(f"{who},{amount}\n" for who, amount in rows),
                "test_form.sh": "test -s result.txt\n",
            },
            "tests": {"test.sh": f'bash test_form.sh && test "$(cat result.txt)" = {shlex.quote(str(result))}\n'},
            "solution": f"{solution} > result.txt",
        }
        prompt = f"Each line of {source} is a name and an amount. Write {ask} to result.txt."
        yield rl.Task(name, [{"role": "user", "content": prompt}], data)
