"""A run's episodes for the browser: a small index, and their text in a blob for each step."""

import functools
import itertools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rl.core.errors import UserError
from rl.models.files import ModelFiles
from rl.runs.folder import RunFolder
from rl.runs.monitoring.callback import numbers
from rl.runs.report.blobs import Blobs, pack
from rl.runs.storage.episodes import read_episodes
from rl.runs.storage.records import reply_of

Record = dict[str, Any]

FLAGS = ("cut off", "dropped", "grader error", "environment error", "updated in flight", "tied group")
_FAULTS = 0b1110
_DETAIL_CHARACTERS = 20_000


class Episodes:
    """Chooses the episodes of one run that go into the page."""

    def __init__(self, run: RunFolder, blobs: Blobs, warn: Callable[[str], None]) -> None:
        self._run, self._blobs, self._warn = run, blobs, warn

    def gather(self, budget: float) -> Record:
        """Within `budget` bytes. Where not all fit, each step keeps some whole groups, first those with faults."""
        paths = sorted(item for kind in ("episodes", "eval_episodes") for item in self._run.episode_steps(kind).items())
        chunks, total, allowance = [], 0, 0.0
        for step, path in paths:
            # One group at a time, since what is shown of it is far smaller than its calls' contexts.
            records = read_episodes(path, with_context_ids=False)
            groups = itertools.groupby(records, lambda e: (e["env"], e["task"], e["epoch"]))
            shown = [self._group(list(group)) for _, group in groups]
            total += sum(len(group["episodes"]) for group in shown)
            allowance += budget / len(paths)
            packed = pack(shown)
            while shown and len(packed) > allowance:
                shown.sort(key=lambda group: not any(episode["flags"] & _FAULTS for episode in group["episodes"]))
                packed = pack(shown := shown[: min(len(shown) - 1, int(len(shown) * allowance / len(packed)))])
            if shown:
                allowance -= len(packed)
                index = [[g["env"], [[e["reward"], e["flags"], e["tokens"]] for e in g["episodes"]]] for g in shown]
                head = {"step": step, "heldOut": path.parent.name != "episodes"}
                chunks.append(head | {"blob": self._blobs.add(packed), "groups": index})
        return {"chunks": chunks, "total": total}

    def _group(self, records: list[Record]) -> Record:
        first = records[0]
        prompt: list[Record] = next((record["calls"][0]["messages"] for record in records if record["calls"]), [])
        tied = len(records) > 1 and len({record["reward"] for record in records}) == 1
        return {
            "env": first["env"],
            "task": first["task"],
            "data": _detail(first["data"]),
            "prompt": [_message(message) for message in prompt],
            "episodes": [self._episode(record, prompt, tied) for record in records],
        }

    def _episode(self, record: Record, prompt: list[Record], tied: bool) -> Record:
        turns: list[Record] = []
        seen = prompt
        for call in record["calls"]:
            shared = _shared(seen, call["messages"])
            if shared < len(seen):
                turns.append({"role": "note", "text": f"A new context, which keeps the first {shared} messages"})
            turns += map(_message, call["messages"][shared:])
            turns.append({"role": "reply" if call["train"] else "reply, not trained", "parts": self._by_version(call)})
            seen = [*call["messages"], reply_of(call).message]
        scores = record["scores"].items()
        flags = (
            record["truncated"],
            record.get("dropped"),
            any(score["error"] for _, score in scores) and not record["error"],
            record["error"],
            len({version for call in record["calls"] for version in call["versions"]}) > 1,
            tied,
        )
        return {
            "reward": _rounded(record["reward"]),
            "advantage": _rounded(record.get("advantage")),
            "tokens": sum(len(call["sampled_ids"]) for call in record["calls"]),
            "flags": sum(bool(flag) << bit for bit, flag in enumerate(flags)),
            "note": record.get("dropped") or record["error"],
            "scores": [
                [name, _rounded(score["value"]) if score["applies"] else "n/a", score["error"], numbers(score["parts"])]
                for name, score in scores
            ],
            "info": _detail(record["info"]),
            "turns": turns,
        }

    def _by_version(self, call: Record) -> list[tuple[int | None, str]]:
        text, ids, versions = call["text"], call["sampled_ids"], call["versions"]
        starts = [0, *(at for at in range(1, len(versions)) if versions[at] != versions[at - 1])]
        cuts = [0]
        for at in starts[1:]:
            cut = _shared(self._decode(ids[:at]), text) if self._tokenizer else len(text) * at // len(ids)
            cuts.append(max(cuts[-1], cut))
        pieces = zip(starts, itertools.pairwise([*cuts, len(text)]), strict=True)
        return [(versions[at] if versions else None, text[start:end]) for at, (start, end) in pieces]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        run = self._run
        files = ModelFiles(str(run.fetch(run.model, weights=False))) if run.model.is_dir() else run.base_model()
        try:
            return files.tokenizer()
        except UserError as error:
            cause = str(error).splitlines()[0]
            self._warn(f"Without the tokenizer, the point where a reply changes version is estimated. {cause}")
            return None


def _shared(ours: Sequence[Any], theirs: Sequence[Any]) -> int:
    """The length of their common beginning."""
    return sum(itertools.takewhile(bool, map(operator.eq, ours, theirs)))


def _message(message: Record) -> Record:
    content, rest = message.get("content") or "", {k: v for k, v in message.items() if k not in ("role", "content")}
    texts = content if isinstance(content, str) else _detail(content), _detail(rest)
    return {"role": str(message.get("role")), "text": "\n".join(filter(None, texts))}


def _detail(value: Any) -> str:
    text = json.dumps(value, indent=1, ensure_ascii=False) if value else ""
    return text if len(text) <= _DETAIL_CHARACTERS else f"{text[:_DETAIL_CHARACTERS]}\n(the rest is in the run folder)"


def _rounded(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else float(f"{value:.6g}")
