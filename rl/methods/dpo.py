"""The method `dpo`: direct preference optimisation."""

from pydantic import PositiveFloat

from rl.algorithms.preferences import Dpo
from rl.core.sequences import Sequence
from rl.learner.step import Objective, Outputs
from rl.methods.common.comparisons import preference
from rl.methods.common.encoder import RowEncoder
from rl.methods.common.pair_method import PairMethod, won
from rl.methods.common.row_method import Row, RowConfig
from rl.orchestrator.learner_pool import LearnerPool


class DpoConfig(RowConfig):
    """The options of `dpo`."""

    chat_template: bool = True
    """With `false`, a reply follows its prompt as plain text."""
    beta: PositiveFloat = 0.1
    """The scale of the implicit reward. A higher value keeps the policy nearer to the model that the
    stage starts from.
    """


class DirectPreference(PairMethod[DpoConfig]):
    """Makes each pair's `chosen` reply likelier than its `rejected` one, relative to the starting model."""

    Config = DpoConfig
    needs_reference = True

    def encode_pair(self, place: str, row: Row, encoder: RowEncoder) -> Sequence:
        return preference(place, row, encoder.renderer, self.config.chat_template)

    async def objective(self, sequences: list[Sequence], learner: LearnerPool) -> Objective:
        return Dpo(beta=self.config.beta, batch_tokens=sum(map(len, sequences)))

    def correctness(self, sequence: Sequence, outputs: Outputs) -> float:
        gains = outputs["logprobs"] - sequence.fields["reference_logprobs"]
        return won(sequence.fields["side"] @ gains)
