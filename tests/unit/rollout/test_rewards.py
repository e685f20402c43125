"""Gates, process rewards and the curriculum."""

from collections import Counter

import numpy as np
import pytest

import rl
from rl.config.grader import GraderConfig
from rl.core.types import Rollout
from rl.data.curriculum import TieFilter
from rl.data.mixture import Mixture
from rl.rollout.grading.rewards import reward_of
from rl.workflows.loading import load_recipe
from tests.support import models
from tests.support.batches import batch_of, fields, stored_group
from tests.support.helpers import call, episode

TOKENIZER = models.tokenizer()


def test_behind_a_closed_gate_only_penalties_count():
    settings = {"form": {"gate": True, "weight": 0.1}, "right": {}, "long": {}}
    graders = {name: GraderConfig(use="exact", **options) for name, options in settings.items()}

    def reward(form):
        scores = {"form": form, "right": rl.Score(1), "long": rl.Score(-0.25)}
        return reward_of(Rollout(episode(""), scores=scores), graders)

    assert [reward(form) for form in (rl.Score(1), rl.Score(0.9), rl.Score.not_applicable())] == pytest.approx(
        [0.85, -0.25, 0.75]
    )


def spoken(texts, spans):
    """An episode with a call for each text, after an untrained one."""
    calls = [
        call([5, index], [*TOKENIZER.encode(text, add_special_tokens=False), models.EOS])
        for index, text in enumerate(["x", *texts])
    ]
    calls[0].train = False
    return Rollout(rl.Episode(rl.Task("t", []), calls), scores={"digits": rl.Score(1.0, spans=spans)})


def located(*rollouts):
    return stored_group("t", list(rollouts), load_recipe("recipe.yaml").model)


def credited(batch, sign):
    sequence = batch.updates[0][0]
    ids = np.concatenate([path.ids[path.targets] for path in sequence.paths])
    return TOKENIZER.decode(ids[np.sign(sequence.fields["advantages"]) == sign].tolist())


def test_a_steps_credit_goes_to_its_own_tokens_even_in_a_tied_group(project):
    spans = [rl.Span(1, 2, 5, call=1), rl.Span(0, 6, 9, call=1), rl.Span(1), rl.Span(9, call=0)]
    group = located(spoken(["é;A=é;B=C;é", "turn"], spans), spoken(["nothing"], []))
    batch = batch_of([group], "algorithm.advantage=centred", "envs.toy.graders.digits.weight=3")
    assert (credited(batch, 1), credited(batch, -1)) == ("A=éturn<|end|>", "B=C")
    (only,) = fields(batch)
    assert set(only["advantages"]) == {-2, 0, 1}


def test_with_a_critic_a_steps_reward_comes_with_its_last_token(project):
    def score(sequences, reference):
        return [dict.fromkeys(("logprobs", "values"), np.zeros(len(sequence))) for sequence in sequences]

    group = located(spoken(["A=B;C"], [rl.Span(-1, 0, 3)]))
    batch = batch_of([group], "algorithm={use: ppo, whiten: false, advantage: {lam: 0}}", score=score)
    assert fields(batch)[0]["advantages"] == [0, 0, -1, 0, 0, 1]


def test_the_curriculum_draws_less_of_what_is_always_or_never_solved_and_resumes():
    outcomes = {"always": [1] * 8, "never": [0] * 8, "sometimes": [0, 1] * 4}

    def fresh():
        return (curriculum := TieFilter({"env": 0.1}, 0)), Mixture({"env": list(outcomes)}, 0, curriculum)

    (curriculum, mixture), counts = fresh(), Counter()
    for _ in range(1200):
        curriculum.record(draw := mixture.draw({"env": 1}), outcomes[draw.task])
        counts[draw.task] += 1
    assert all(0.06 < counts[task] / counts["sometimes"] < 0.15 for task in ("always", "never"))
    (resumed := fresh()[1]).restore(mixture.state())
    assert [resumed.draw({"env": 1}) for _ in range(50)] == [mixture.draw({"env": 1}) for _ in range(50)]
