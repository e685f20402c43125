"""The method `sft`: supervised fine-tuning on the assistant's tokens."""

from statistics import fmean

from rl.algorithms.objective import Likelihood
from rl.core.sequences import Sequence
from rl.learner.step import Objective, Outputs
from rl.methods.common.demonstrations import has_blank_reply
from rl.methods.common.encoder import RowEncoder
from rl.methods.common.records import is_labelled_false, layout_of
from rl.methods.common.row_method import Row, RowConfig, RowMethod
from rl.orchestrator.learner_pool import LearnerPool
from rl.runs.analysis.statistics import student_interval
from rl.trainer.prepared import Example


class SftConfig(RowConfig):
    """The options of `sft`."""

    chat_template: bool = True
    """With `false`, a reply follows its prompt as plain text."""


class Supervised(RowMethod[SftConfig]):
    """Imitates the replies in rows of `messages`, or of `prompt` and `completion`."""

    Config = SftConfig

    def read(self, place: str, row: Row, encoder: RowEncoder) -> Example | None:
        layout = layout_of(place, row)
        if is_labelled_false(layout) or has_blank_reply(layout):
            return None
        return Example(encoder.demonstration(place, row, self.config.chat_template))

    async def objective(self, sequences: list[Sequence], learner: LearnerPool) -> Objective:
        return Likelihood()

    def summarise(self, train: list[Example], held_out: list[Example], outputs: list[Outputs]) -> Row:
        """Higher scores are better everywhere, so the score is the log-probability of a token, and not the loss."""
        means = [float(scored["logprobs"].mean()) for scored in outputs]
        low, high = student_interval(means, highest=0.0)
        return {"score": fmean(means), "n": len(means), "ci_low": low, "ci_high": high, "loss": -fmean(means)}
