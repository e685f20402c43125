"""The keys of `rl serve` and `rl tune-harness`. docs/serving.md and docs/tuning.md describe them."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rl.config.grader import GraderConfig
from rl.config.section import BadKey, Section
from rl.core.plugins import Command

LIVE = "live"
"""What stands for an environment's name, where replies come from traffic."""

ENDLESS = 10**9
"""The `steps` of a run that serves."""


class ServeConfig(Section):
    """How `rl serve` answers requests and learns from feedback. See docs/serving.md."""

    engines: PositiveInt = 1
    """Engine replicas that answer users. Their other settings are those of `rollout`."""
    batch_size: Annotated[int, Field(ge=2, le=16384)] = 32
    """Replies in a training step."""
    max_staleness: PositiveInt | None = None
    """A reply is left out once the learner is more steps than this beyond its version. By default, 4 times
    `eval.every`.
    """
    graders: dict[str, GraderConfig] = {}
    """Graders whose weighted scores are added to any feedback. Each call sees one reply."""
    feedback_wait_s: NonNegativeFloat = 300.0
    """With graders, how long a reply waits for feedback before it is trained on without any."""
    trust_metadata: bool = False
    """Whether graders see the `metadata` of every request, which lets anyone with a chat key steer them. Otherwise
    they see it only if the request also has the feedback key, as `X-Feedback-Key`.
    """
    min_gain: NonNegativeFloat = 0.0
    """A new version is served only if its mean held-out score rises by more than this."""
    max_regression: NonNegativeFloat = 0.05
    """A new version is served only if no environment's score is more than this below the best of its ancestors."""
    keep: Annotated[int, Field(ge=2)] = 3
    """How many promoted versions are kept for `rl rollback`."""
    retention_days: PositiveFloat = 30.0
    """A reply and its feedback are erased after this long."""
    max_replies: PositiveInt = 100_000
    """Beyond this many stored replies the oldest are erased sooner, except those that wait to be trained on."""
    max_request_bytes: PositiveInt = 1 << 20
    """The largest request body."""
    requests_per_minute: Annotated[float, Field(ge=1)] = 6000.0
    """The rate limit of each key. A minute's worth may come at once."""
    max_concurrent: PositiveInt = 256
    """The most requests in progress, for each of the three kinds of key: chat, feedback and admin."""
    timeout_s: PositiveFloat = 300.0
    """The timeout of a reply."""

    @model_validator(mode="after")
    def _holds_a_batch(self) -> Self:
        if self.max_replies < 2 * self.batch_size:
            raise BadKey("max_replies", f"no batch could ever wait in so few.\nUse {2 * self.batch_size} or more.")
        return self


class ProposerConfig(Section):
    """What writes each candidate harness. Give either `command` or `model`."""

    command: Command | None = None
    """A program, such as a coding agent, that edits the candidate."""
    sandbox: str | dict[str, Any] | None = None
    """Where a `command` runs. By default, in the harness's kind of sandbox. `unisolated` runs it as you, with your
    files, environment variables and network, as a coding agent that uses your login needs.
    """
    variables: list[str] = []
    """The names of environment variables, such as an API key, that a sandboxed `command` gets."""
    model: str | None = None
    """An entry of `frozen`, which gets tools to read the history and write the candidate."""
    timeout_s: PositiveFloat = 1800.0
    """The timeout of one proposal."""
    max_turns: PositiveInt = 30
    """The most turns that a `model` gets for one proposal."""

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if bool(self.command) == bool(self.model):
            raise BadKey("command", "a proposer is either this, or the `model` of an entry of `frozen`.\nGive one.")
        return self


class TuneConfig(Section):
    """How `rl tune-harness` searches for a better harness. See docs/tuning.md."""

    proposer: ProposerConfig | None = None
    """What writes the candidates. The command needs one."""
    env: str | None = None
    """The environment to tune, which has `use: harness` and a `command`. By default, the only one."""
    tasks: PositiveInt = 50
    """Training tasks that each candidate is tried on, with the sampling settings of `eval`."""
    candidates: PositiveInt = 10
    """How many candidates are tried, besides the starting harness."""
    max_tokens: PositiveInt | None = None
    """A budget for the tokens of all candidates' calls. It is checked between candidates, and adds up over resumes."""
    max_hours: PositiveFloat | None = None
    """A budget for time, including the proposer's. It is checked between candidates, and adds up over resumes."""
    concurrency: PositiveInt = 16
    """Episodes played at once."""
    show_answers: bool = False
    """Whether traces hold each task's `data`. A proposer can then write examples into a candidate, or make it score
    well by memorising.
    """
