"""reasoning-gym's generated tasks, and its own scorers."""

import dataclasses
import difflib
import functools
import hashlib
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydantic

import rl

_SEEDS = 2**30  # An item is generated from the seed plus its index, so the splits' seeds lie this far apart.
_GENERATION_TIMEOUT_S = 3600


def _library() -> Any:
    try:
        import reasoning_gym.composite
        import reasoning_gym.utils
    except ImportError as error:
        raise rl.UserError(
            f"reasoning-gym cannot be imported: {error}.\nInstall it with: pip install reasoning-gym"
        ) from error
    return reasoning_gym


def _offer(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known := sorted(known), n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def _typed(value: Any, annotation: Any) -> Any:
    """YAML has no tuples, enums or dataclasses, which some options are."""
    try:
        return pydantic.TypeAdapter(annotation).validate_python(value)
    except (pydantic.ValidationError, pydantic.PydanticUserError):
        return value  # Some annotations are narrower than what the data set takes. Its own check decides.


def _create(name: str, options: dict[str, Any], seed: int, size: int) -> Any:
    library = _library()
    if name not in library.factory.DATASETS:
        raise rl.UserError(f"reasoning-gym has no data set {name!r}. {_offer(name, library.factory.DATASETS)}")
    config = library.factory.DATASETS[name][1]
    known = {field.name for field in dataclasses.fields(config)} - {"seed", "size"}
    for option in options.keys() - known:
        raise rl.UserError(f"{name} has no option {option}. {_offer(option, [*known, 'train_size', 'eval_size'])}")
    hints = typing.get_type_hints(config)
    typed = {option: _typed(value, hints[option]) for option, value in options.items()}
    try:
        return library.create_dataset(name, **typed, seed=seed, size=size)
    except (AssertionError, TypeError, ValueError) as error:
        raise rl.UserError(f"{name} refuses the options {options}: {error}\nCorrect them.") from error


def _generate(name: str, options: dict[str, Any], splits: dict[str, tuple[int, int]]) -> dict[str, list[dict]]:
    """In a process with a fixed hash seed: some generators walk sets, and a resumed run needs the same tasks."""
    _create(name, options, seed=0, size=1)  # Refuses bad options here, with their own message.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "entries"
        path.write_bytes(pickle.dumps((name, options, splits)))
        command, env = [sys.executable, "-P", "-m", __name__, str(path)], os.environ | {"PYTHONHASHSEED": "0"}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_GENERATION_TIMEOUT_S)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise rl.UserError(f"{name} could not generate its tasks: {cause}\nChange its options, or the seed.")
        return pickle.loads(path.read_bytes())


def _answer_request(path: Path) -> None:
    name, options, splits = pickle.loads(path.read_bytes())
    entries = {split: list(_create(name, options, seed, n)) if n else [] for split, (seed, n) in splits.items()}
    path.write_bytes(pickle.dumps(entries))


class ReasoningGym(rl.Env):
    """One reply to each task of a reasoning-gym data set. Further options are that data set's."""

    def __init__(
        self,
        dataset: str,
        train_size: pydantic.NonNegativeInt = 2000,
        eval_size: pydantic.NonNegativeInt = 200,
        seed: int = 0,
        system: str = "default",
        **options: Any,
    ) -> None:
        self._dataset, self._options, self._system = dataset, options, system
        start = random.Random(seed).randrange(_SEEDS)
        self._splits = {"eval": (start, eval_size), "train": (start + _SEEDS, train_size)}

    def tasks(self, split: str) -> Iterator[rl.Task]:
        system = _library().utils.SYSTEM_PROMPTS.get(self._system, self._system)
        opening = [{"role": "system", "content": system}] if system else []
        source = {"dataset": self._dataset, "options": self._options}
        # Other seeds can still give the same question.
        seen = {entry["question"] for entry in self._entries["eval"]} if split == "train" else set()
        for index, entry in enumerate(self._entries[split]):
            if (question := entry["question"]) not in seen:
                seen.add(question)
                yield rl.Task(
                    hashlib.blake2b(question.encode(), digest_size=8).hexdigest(),
                    [*opening, {"role": "user", "content": question}],
                    entry | {"reasoning_gym": source},
                    f"{self._dataset}, {split} task {index}",
                )

    @functools.cached_property
    def _entries(self) -> dict[str, list[dict]]:
        return _generate(self._dataset, self._options, self._splits)


@rl.grader
class Scorer:
    """The data set's own score for the last <answer> tag, or for the whole completion without `extract`."""

    def __init__(self, extract: bool = True) -> None:
        self._extract = _library().utils.extract_answer if extract else str.strip
        self._datasets: dict[str, Any] = {}

    def __call__(self, episode: rl.Episode) -> float:
        entry = episode.task.data
        source = entry["reasoning_gym"]
        if (key := json.dumps(source, default=str)) not in self._datasets:
            # Some scorers read the data set's options.
            self._datasets[key] = _create(source["dataset"], source["options"], seed=0, size=1)
        return self._datasets[key].score_answer(self._extract(episode.completion), dict(entry))


score = Scorer  # A class, so that importing the library does not count against the first reply's deadline.

if __name__ == "__main__":
    _answer_request(Path(sys.argv[1]))
