"""Signs that a reward is being gamed. They only warn, since a person must read the episodes to be sure."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rl.config.env import EnvConfig
from rl.core.groups import reply_digest
from rl.runs.analysis.statistics import margin
from rl.runs.analysis.trends import History, rise, steady_rewards

Record = dict[str, Any]

KINDS = ("gamed_reward", "runaway_length", "same_reply")
_WINDOW = 8  # Steps.
_BLOCKS = 8
_SURE = 4  # Standard errors. High, because the test is made at every step, against the best of several stretches.
_MORE_TRUNCATED = 0.3
_SAME_SHARE, _SAME_TASKS = 0.9, 12
_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 2000


class Alarm(NamedTuple):
    """A sign of a gamed reward, with the episodes that show it best."""

    kind: str
    env: str
    text: str
    examples: list[Record]


class _Finding(NamedTuple):
    kind: str
    about: str
    text: str
    telling: Callable[[Record], Any]
    """Higher for a better example."""


class Monitors:
    """An alarm is raised when its sign appears, and is `active` until the sign is gone."""

    def __init__(self, envs: dict[str, EnvConfig], steps: int) -> None:
        self._configs, self._steps = envs, steps
        self._envs = {name: _Watch(name, config) for name, config in envs.items()}
        self._best: dict[str, tuple[Record, dict[str, list[float]]]] = {}
        self._raised: dict[tuple[str, str], dict[tuple[str, str], int]] = {}

    @property
    def active(self) -> set[str]:
        return {kind for found in self._raised.values() for kind, _ in found}

    def step(self, row: Record, episodes: list[Record]) -> list[Alarm]:
        alarms = []
        for env, reward in steady_rewards(self._configs, self._steps, row).items():
            if env in self._envs:
                own = _graded(episodes, env)
                alarms += self._news("step", env, list(self._envs[env].step(row["envs"][env], reward, own)), own)
        return alarms

    def evaluation(self, row: Record, episodes: list[Record]) -> list[Alarm]:
        now = {name: list(watch.rewards) for name, watch in self._envs.items() if watch.rewards}
        best, then = self._best.setdefault(row["env"], (row, now))
        if row["score"] >= best["score"]:
            self._best[row["env"]] = row, now
        trained = [row["env"]] if row["env"] in now else list(now)
        rose = [env for env in trained if rise(then.get(env) or self._envs[env].first, now[env]) > _SURE]
        found = []
        if rose and best["score"] - row["score"] > math.hypot(margin(best), margin(row)):
            text = (
                f"The held-out score of {row['env']} fell from {best['score']:.3g} at step {best['step']} to "
                f"{row['score']:.3g}, while the training reward of {rose[0]} rose"
            )
            found.append(_Finding("gamed_reward", "held-out", text, lambda episode: -episode["reward"]))
        return self._news("evaluation", row["env"], found, _graded(episodes, row["env"]))

    def _news(self, source: str, env: str, found: list[_Finding], episodes: list[Record]) -> list[Alarm]:
        known = self._raised.get((source, env), {})
        lingering = {sign: left - 1 for sign, left in known.items() if left > 1}  # So that an alarm does not flicker.
        self._raised[source, env] = lingering | {(f.kind, f.about): _WINDOW if source == "step" else 1 for f in found}
        return [
            Alarm(f.kind, env, f.text, [_example(e) for e in sorted(episodes, key=f.telling, reverse=True)[:_EXAMPLES]])
            for f in found
            if (f.kind, f.about) not in known
        ]


class _Watch:
    """One environment's figures."""

    def __init__(self, env: str, config: EnvConfig) -> None:
        self._env = env
        graders = config.graders.items()
        self._audits = [name for name, grader in graders if grader.weight.is_zero and grader.gate is None]
        self._histories: dict[str, tuple[History, History]] = defaultdict(lambda: (History(), History()))
        self._replies: deque[tuple[Counter[int], set[str]]] = deque(maxlen=_WINDOW)
        self.rewards: deque[float] = deque(maxlen=_WINDOW)
        self.first: list[float] = []

    def step(self, means: Record, reward: float, episodes: list[Record]) -> Iterator[_Finding]:
        self.rewards.append(reward)
        if len(self.first) < _WINDOW // 2:
            self.first.append(reward)
        for name in self._audits:
            falls = self._falls(f"graders.{name}", means["graders"].get(name))
            if fall := next((fall for fall in falls if fall.reward_rise > _SURE), None):
                text = (
                    f"In {self._env}, the audit grader {name} fell from {fall.peak:.3g} to {fall.now:.3g} "
                    "while the training reward rose"
                )
                yield _Finding("gamed_reward", name, text, _rewarded_against(name))
        cuts, lengths = (
            self._falls(key, -means[key] if key in means else None) for key in ("truncated", "mean_tokens")
        )
        cut = next((fall for fall in cuts if fall.peak - fall.now > _MORE_TRUNCATED), None)
        length = next((fall for fall in lengths if fall.now < 3 * fall.peak), None)
        if cut and lengths:
            text = (
                f"In {self._env}, the share of replies that are cut off rose from {abs(cut.peak):.0%} to {-cut.now:.0%}"
            )
            yield _Finding("runaway_length", "", text, _tokens)
        elif length and all(fall.reward_rise < 1 for fall in lengths):
            text = (
                f"In {self._env}, episodes grew from {-length.peak:.0f} to {-length.now:.0f} tokens, for no more reward"
            )
            yield _Finding("runaway_length", "", text, _tokens)
        yield from self._sameness(episodes)

    def _falls(self, key: str, value: float | None) -> list["_Fall"]:
        """Clear falls from the best of the stretches before. Short ones show a sudden fall, long ones a slow one."""
        values, rewards = self._histories[key]
        if value is not None:
            values.append(value)
            rewards.append(self.rewards[-1])
        falls, count = [], len(values)
        for size in sorted({_WINDOW, max(_WINDOW, count // _BLOCKS)}):
            stretches = [range(end - size, end) for end in range(count, size - 1, -size)[:_BLOCKS]]
            if (
                len(stretches) > 1
                and values.rise(peak := max(stretches[1:], key=values.mean), now := stretches[0]) < -_SURE
            ):
                falls.append(_Fall(values.mean(peak), values.mean(now), rewards.rise(peak, now)))
        return falls

    def _sameness(self, episodes: list[Record]) -> Iterator[_Finding]:
        self._replies.append((Counter(map(_reply, episodes)), {episode["task"] for episode in episodes}))
        counts: Counter[int] = sum((counts for counts, _ in self._replies), Counter())
        tasks = set().union(*(tasks for _, tasks in self._replies))
        if len(self._replies) == _WINDOW and len(tasks) >= _SAME_TASKS:
            ((commonest, count),) = counts.most_common(1)
            if count >= _SAME_SHARE * counts.total():
                text = f"In {self._env}, {count / counts.total():.0%} of the replies to {len(tasks)} tasks are the same"
                yield _Finding("same_reply", "", text, lambda episode: _reply(episode) == commonest)


class _Fall(NamedTuple):
    peak: float
    now: float
    reward_rise: float


def _graded(episodes: list[Record], env: str) -> list[Record]:
    return [episode for episode in episodes if episode["env"] == env and episode["reward"] is not None]


def _rewarded_against(grader: str) -> Callable[[Record], Any]:
    return lambda episode: (-(episode["scores"][grader]["value"] or 0), episode["reward"])


def _reply(episode: Record) -> int:
    """A row has either its calls, or the driver's summary of them."""
    if "summary" in episode:
        return episode["summary"].reply_digest
    return reply_digest([call["text"] for call in episode["calls"] if call["train"]])


def _tokens(episode: Record) -> int:
    if "summary" in episode:
        return episode["summary"].sampled_tokens
    return sum(len(call["sampled_ids"]) for call in episode["calls"])


def _example(episode: Record) -> Record:
    scores = {name: score["value"] for name, score in episode["scores"].items()}
    where = {key: episode[key] for key in ("task", "epoch", "episode", "reward")}
    completion = episode["summary"].excerpt if "summary" in episode else episode["completion"]
    return where | {"scores": scores, "completion": completion[:_EXAMPLE_CHARACTERS]}
