"""Training on tokens that top-p or top-k drew, against plain PyTorch on masked logits."""

import itertools

import numpy as np
import pytest
import torch

from rl.algorithms.credit import weigh
from rl.algorithms.objective import PolicyObjective
from rl.core.kept_sets import KeptSets
from rl.core.sequences import Path, Sequence
from rl.core.types import kept_sets_of, with_kept_sets
from rl.learner.scorer import Scorer
from rl.learner.step import Division, accumulate
from rl.learner.tree import build_tree, count_nodes
from tests import DEVICE
from tests.support import models
from tests.support.helpers import assert_same_gradients, random_episodes, take_gradients
from tests.unit.learner.test_step import CLIPPED, scorer_of

pytestmark = pytest.mark.gpu
TEMPERATURE, ENTROPY = 0.7, 0.3
OBJECTIVE = PolicyObjective(CLIPPED, TEMPERATURE, entropy=ENTROPY)


def kept_sets(sets):
    return KeptSets.of_lists([len(own) for own in sets], [token for own in sets for token in own])


def as_lists(kept):
    cuts = itertools.accumulate(kept.sizes, initial=0)
    return [kept.ids[start:end].tolist() for start, end in itertools.pairwise(cuts)]


def truncated_episodes(mixed=True):
    """Siblings begin with the same tokens, and two versions gave them their sets. If `mixed`, some calls have none."""

    def drawn_from(version, token):
        random = np.random.default_rng([version, token])
        others = random.choice(models.VOCABULARY, random.choice([0, 1, 5, 200]), replace=False)
        return sorted({token, *others.tolist()})

    def truncated(call, number):
        if mixed and number % 5 == 4:
            return call
        return with_kept_sets(call, kept_sets([drawn_from(number // 2 % 2, token) for token in call.sampled_ids]))

    numbers = itertools.count()
    return [[truncated(call, next(numbers)) for call in calls] for calls in random_episodes(1)]


def masked_scores(model, calls, temperature=TEMPERATURE):
    """Each sampled token's log-probability and entropy, with none of the learner's code."""
    logprobs, entropies = [], []
    for call in calls:
        ids = torch.tensor(call.context_ids + call.sampled_ids, device=model.device)
        logits = model(ids[None], use_cache=False).logits[0, len(call.context_ids) - 1 : -1].float() / temperature
        sets = as_lists(kept) if (kept := kept_sets_of(call)) else [range(models.VOCABULARY)] * len(logits)
        for row, own, token in zip(logits, sets, call.sampled_ids, strict=True):
            within = row[list(own)].log_softmax(dim=0)
            logprobs.append(within[own.index(token)])
            entropies.append(-(within.exp() * within).sum())
    return torch.stack(logprobs), torch.stack(entropies)


def batch_and_gradient(model, episodes):
    """GRPO with an entropy bonus, as if a slightly different policy had sampled."""
    random, sequences, total = np.random.default_rng(0), [], 0
    for calls, advantage in zip(episodes, np.linspace(-1, 1, len(episodes)), strict=True):
        logprobs, entropy = masked_scores(model, calls)
        sampling = logprobs.detach() + logprobs.new_tensor(0.3 * random.normal(size=len(logprobs)))
        ratio = (logprobs - sampling).exp()
        total = total - (torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + ENTROPY * entropy).sum()
        sequences.append(Sequence.of_calls(calls))
        sequences[-1].fill("sampling_logprobs", sampling.cpu().numpy())
        sequences[-1].fill("advantages", advantage)
    (total / sum(map(len, sequences))).backward()
    return weigh(sequences), take_gradients(model)


@pytest.mark.parametrize(("family", "mixed"), [("llama", False), ("llama", True), ("gemma2", True), ("lfm2", True)])
def test_the_gradient_is_that_of_masked_logits_however_the_batch_is_split(family, mixed):
    """Gemma 2 caps its logits. The last budget splits the episodes that have two paths."""
    sequences, expected = batch_and_gradient(models.build(family).eval().to(DEVICE), truncated_episodes(mixed))
    scorer, nodes = scorer_of(family), count_nodes(path for sequence in sequences for path in sequence.paths)
    for budget, chunk_rows in ((10 * nodes, 1000), (nodes // 3, 3), (1, 1000)):
        scorer.head.chunk_logits = chunk_rows * models.VOCABULARY
        division = Division(budget, scorer.policy.shares_prefixes)
        accumulate(scorer, sequences, OBJECTIVE, lambda loss, _: loss.backward(), division)
        assert_same_gradients(take_gradients(scorer.policy.model), expected)


def test_siblings_share_every_node_and_a_row_of_logits_only_if_their_sets_agree():
    ids, targets = np.arange(5, dtype=np.int32), np.array([3, 4])
    sets = [[[3, 7], [4]], [[3, 7], [4, 9]], [[3, 7], [4]]]
    tree = build_tree([Path(ids, targets, kept=kept_sets(own)) for own in sets] + [Path(ids, targets)])
    rows = zip(tree.predictions.nodes.tolist(), (own.tolist() for own in tree.predictions.kept), strict=True)
    assert len(tree) == 4 and sorted(rows) == [(2, []), (2, [3, 7]), (3, []), (3, [4]), (3, [4, 9])]


def test_a_token_that_had_no_rival_is_certain_and_has_no_gradient_even_in_bfloat16():
    scorer = Scorer(models.build("llama").to(DEVICE, torch.bfloat16))
    path = Path(np.arange(5, dtype=np.int32), np.array([3, 4]), kept=kept_sets([[3], [4]]))
    outputs = scorer([path], 0.01, True)
    (outputs["logprobs"] + outputs["entropy"]).sum().backward()
    assert outputs["logprobs"].tolist() == outputs["entropy"].tolist() == [0, 0]
    assert not any(parameter.grad.any() for parameter in scorer.parameters())


def test_kept_sets_make_the_host_wait_for_nothing():
    """The meta device has no values, so whatever would make the host wait for a GPU raises there."""
    paths = [path for calls in truncated_episodes() for path in Sequence.of_calls(calls).paths]
    scorer = scorer_of("llama").to("meta")
    scorer.head.chunk_logits = 10 * models.VOCABULARY
    outputs = scorer(paths, TEMPERATURE, True)
    (outputs["logprobs"] + outputs["entropy"]).sum().backward()
    assert scorer.head.weight.grad.is_meta
