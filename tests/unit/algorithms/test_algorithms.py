"""From a recipe's algorithm and graded groups to a loss and its gradient, against the papers and against TRL."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rl
from rl.algorithms.credit import weigh
from rl.algorithms.objective import Likelihood
from rl.core.errors import UserError
from rl.core.types import Rollout
from rl.learner.optimizers import adamw
from rl.learner.scorer import Scorer
from rl.learner.step import Division, accumulate, padded
from rl.methods.common.demonstrations import demonstration
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.workflows.loading import load_recipe
from tests.support import models, papers
from tests.support.batches import batch_of, stored_group
from tests.support.helpers import assert_same_gradients, call, plain_logprobs, random_episodes, take_gradients, write

LIMIT, SEEDS = 8, range(12)
OUTPUTS = {"logprobs": "new", "values": "values", "entropy": "entropy"}


def as_groups(rewards_and_calls):
    return [
        stored_group(
            str(index),
            [Rollout(rl.Episode(rl.Task("t", []), calls), scores={"digits": rl.Score(r)}) for r, calls in group],
        )
        for index, group in enumerate(rewards_and_calls)
    ]


class Generated:
    """Groups of uneven episodes whose model outputs are leaves. An episode's first token is its number."""

    def __init__(self, seed, drift):
        random, self.episodes, self.groups = np.random.default_rng(seed), [], []
        for index in range(random.integers(2, 5)):
            rewards = random.choice([0, 1, 0.35, -2], random.integers(2, 6)) * (index != 1)
            rewards[0] += index == 0
            self.groups.append([self._episode(float(reward), random, drift) for reward in rewards])

    def _episode(self, reward, random, drift):
        length = random.integers(1, LIMIT + 1)

        def near(centre, spread):
            return torch.tensor(centre + spread * random.normal(size=length), dtype=torch.float32)

        new, values = near(-3, 1), near(0, 1)
        episode = SimpleNamespace(reward=reward, number=len(self.episodes), old_values=near(values.numpy(), 0.3))
        episode.sampling, episode.old, episode.reference = (near(new.numpy(), drift) for _ in range(3))
        episode.new, episode.values, episode.entropy = (t.requires_grad_() for t in (new, values, near(2, 0.1)))
        self.episodes.append(episode)
        return episode

    def _of(self, sequence):
        return self.episodes[sequence.paths[0].ids[0]]

    def score(self, sequences, reference):
        episodes = map(self._of, sequences)
        return [
            {"logprobs": (e.reference if reference else e.old).numpy(), "values": e.old_values.numpy()}
            for e in episodes
        ]

    def loss(self, *overrides):
        """Through the real source of batches and the real objective. Each episode has tool output in its middle."""

        def calls(e):
            cut = (len(e.new) + 1) // 2
            first, second = call([e.number], [1] * cut, e.sampling[:cut].tolist()), e.sampling[cut:].tolist()
            return [first] + [call([e.number, *[1] * cut, 7, 7], [1] * len(second), second)] * bool(second)

        groups = as_groups([[(e.reward, calls(e)) for e in group] for group in self.groups])
        self.batch = batch_of(groups, *overrides, score=self.score)
        update = self.batch.updates[0]
        outputs = {key: torch.cat([getattr(self._of(s), name) for s in update]) for key, name in OUTPUTS.items()}
        return self.batch.objective(padded(update, outputs))[0]

    def assert_same(self, actual, expected):
        leaves = [getattr(episode, name) for episode in self.episodes for name in OUTPUTS.values()]
        slopes = [torch.cat(torch.autograd.grad(x, leaves, materialize_grads=True)) for x in (actual, expected)]
        assert actual.item() == pytest.approx(expected.item(), abs=1e-5, rel=1e-4)
        torch.testing.assert_close(*slopes, atol=1e-6, rtol=1e-3)
        return slopes[0]


@pytest.mark.parametrize(
    ("name", "drift"),
    [
        ("grpo", 0.3),
        ("dr_grpo", 0.3),
        ("rloo", 0.3),
        ("dapo", 0.3),
        ("gspo", 6e-4),
        ("cispo", 1.5),
        ("async_grpo", 1.5),
    ],
)
def test_each_preset_agrees_with_its_paper(project, name, drift):
    """The drift is such that some tokens are clipped, and some are not."""
    for seed in SEEDS:
        data = Generated(seed, drift)
        actual = data.loss(
            f"algorithm.use={name}", "algorithm.correction=null", *["algorithm.overlong.buffer=6"] * (name == "dapo")
        )
        for episode in data.episodes if name == "dapo" else ():
            episode.reward += papers.dapo_length_reward((len(episode.new) + 1) // 2, LIMIT, 6)  # Its longer reply.
        assert data.assert_same(actual, getattr(papers, name)(data.groups, LIMIT)).any()


def test_drifted_sequences_lose_only_their_negative_advantages(project):
    for seed in SEEDS:
        data = Generated(seed, 0.3)
        data.assert_same(data.loss("algorithm.loss=sequence_masked"), papers.sequence_masked(data.groups))


def test_on_fresh_samples_async_grpo_is_grpo(project):
    data = Generated(0, 0)
    assert data.assert_same(data.loss("algorithm.use=async_grpo"), papers.grpo(data.groups, LIMIT)).any()


def test_a_recipe_that_sets_the_clip_range_of_a_shipped_one_keeps_the_clipped_loss(project):
    loss = load_recipe("tool-math", ["algorithm.loss.clip_high=0.28"]).algorithm.loss
    assert (loss.use, loss.plugin.options) == ("clipped", {"clip_high": 0.28})
    assert load_recipe("tool-math", []).algorithm.loss.use == "probability_masked"


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("name", "weight"),
    [("decoupled", lambda w: w), ("truncated", lambda w: min(w, 2)), ("masked", lambda w: w * (0.5 <= w <= 2))],
)
def test_each_correction_agrees_with_its_paper(project, name, weight, level):
    for seed in SEEDS:
        data = Generated(seed, 0.4)
        actual = data.loss(f"algorithm.correction={{use: {name}, level: {level}}}", "algorithm.epochs=2")
        data.assert_same(actual, papers.corrected_grpo(data.groups, weight, level))


def test_ppo_agrees_with_its_paper_and_only_sampled_tokens_are_steps(project):
    settings = "use: ppo, advantage: {gamma: 0.9, lam: 0.8}, critic: {clip: 0.25, weight: 0.7}, kl: 0.1, entropy: 0.03"
    for seed in SEEDS:
        data = Generated(seed, 0.3)
        expected = papers.ppo(data.episodes, 0.9, 0.8, 0.25, 0.7, 0.1, 0.03)
        data.assert_same(data.loss(f"algorithm={{{settings}}}"), expected)


def test_only_the_critic_learns_during_its_warm_up(project):
    data = Generated(0, 0.3)
    data.loss("algorithm={use: ppo, critic: {warmup: 1}}").backward()
    assert not any(e.new.grad.any() for e in data.episodes) and any(e.values.grad.any() for e in data.episodes)


def test_a_tied_group_keeps_its_kl_gradient(project):
    data = Generated(0, 0.3)
    data.loss("algorithm.kl=0.1").backward()
    assert all(episode.new.grad.all() for episode in data.groups[1])


def test_a_loss_comes_from_a_users_file(project):
    write(
        project / "own.py",
        """
        def squared(tokens, *, scale: float = 1.0): return scale * tokens.logprobs**2
        def averaged(tokens): return tokens.logprobs.mean()
        """,
    )
    data = Generated(0, 0.3)
    expected = 3 * torch.cat([episode.new for episode in data.episodes]).square().mean()
    data.assert_same(data.loss("algorithm.loss={use: 'own.py:squared', scale: 3}"), expected)
    with pytest.raises(UserError, match=r"shape \[sequences, tokens\]"):
        data.loss("algorithm.loss=own.py:averaged")


def our_gradients(folder, sequences, objective):
    scorer = Scorer(models.load(folder))
    scorer.choose_attention()
    accumulate(scorer, sequences, objective, lambda loss, _: loss.backward(), Division(100))
    return take_gradients(scorer.policy.model)


@pytest.fixture
def without_dropout(tmp_path):
    return models.save(tmp_path / "model", attention_dropout=0.0)


TRL_SETTINGS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def test_the_grpo_gradient_is_trls(project, without_dropout):
    """TRL is handed fixed replies, and does the rest itself: advantages, ratios, clipping and averaging."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, rewards = models.load(without_dropout), [1, 0, 0.5, 0, 1, 1, 1, 1, 0, -1, 0, 2]
    calls = [episode[0] for episode in random_episodes(5)]
    replies = {
        "prompt_ids": [c.context_ids for c in calls],
        "completion_ids": [c.sampled_ids for c in calls],
        "logprobs": None,
    }
    config = trl.GRPOConfig(
        "out", num_generations=4, per_device_train_batch_size=12, temperature=0.7, num_iterations=2, **TRL_SETTINGS
    )
    rows = [{"prompt": str(index // 4)} for index in range(12)]
    trainer = trl.GRPOTrainer(
        model,
        lambda **_: rewards,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=models.tokenizer(),
        rollout_func=lambda *_: dict(replies),
    )
    model.train()
    inputs = trainer._generate_and_score_completions(rows)
    for sampled in calls:
        sampled.logprobs = plain_logprobs(model, [sampled], 0.7).tolist()
    models.perturb(model, 0, scale=0.01).save_pretrained(without_dropout)
    trainer.current_gradient_accumulation_steps = 1
    trainer.compute_loss(model, inputs).backward()
    assert 0 < trainer._metrics["train"]["clip_ratio/region_mean"][0] < 1

    episodes = [(reward, [sampled]) for reward, sampled in zip(rewards, calls, strict=True)]
    batch = batch_of(as_groups([episodes[i : i + 4] for i in (0, 4, 8)]), "rollout.temperature=0.7")
    assert_same_gradients(our_gradients(without_dropout, batch.updates[0], batch.objective), take_gradients(model))


def test_on_the_same_replies_several_steps_give_trls_weights(project, without_dropout):
    """As in the race: TRL's whole loop, a group at a time, with its defaults for clipping and for AdamW."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rewards = [1, 0, 0.5, 0, 1, 1, 1, 1, 0, -1, 0, 2]
    steps = [[episode[0] for episode in random_episodes(seed)] for seed in range(4)]
    replies = (
        {
            "prompt_ids": [c.context_ids for c in calls],
            "completion_ids": [c.sampled_ids for c in calls],
            "logprobs": None,
        }
        for calls in steps
    )
    batch = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    loop = {"max_steps": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "save_strategy": "no"}
    theirs, config = models.load(without_dropout), trl.GRPOConfig("out", **batch, **loop, **TRL_SETTINGS)
    rows = datasets.Dataset.from_list([{"prompt": str(index)} for index in range(12)])
    options = {"processing_class": models.tokenizer(), "rollout_func": lambda *_: next(replies)}
    trl.GRPOTrainer(theirs, lambda **_: rewards, config, rows, **options).train()

    ours, learner = models.load(without_dropout), load_recipe("recipe.yaml", []).learner
    scorer, start = Scorer(ours), torch.nn.utils.parameters_to_vector(ours.parameters()).detach()
    scorer.choose_attention()
    optimizer = adamw(
        [{"params": ours.parameters(), "lr": 1e-3, "betas": learner.betas, "weight_decay": learner.weight_decay}]
    )
    for calls in steps:
        for sampled in calls:
            with torch.no_grad():
                sampled.logprobs = scorer(rl.Sequence.of_calls([sampled]).paths)["logprobs"].tolist()
        episodes = [(reward, [sampled]) for reward, sampled in zip(rewards, calls, strict=True)]
        batch = batch_of(as_groups([episodes[i : i + 4] for i in (0, 4, 8)]), "algorithm.use=async_grpo")
        accumulate(scorer, batch.updates[0], batch.objective, lambda loss, _: loss.backward(), Division(100))
        assert torch.nn.utils.clip_grad_norm_(ours.parameters(), learner.max_grad_norm) > 1
        optimizer.step()
        optimizer.zero_grad()
    our_move, their_move = (torch.nn.utils.parameters_to_vector(m.parameters()) - start for m in (ours, theirs))
    assert (our_move - their_move).norm() < 1e-3 * their_move.norm()


def test_the_sft_gradient_is_trls(project, without_dropout):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [{"prompt": f"What is {n}?\n", "completion": "hello world " * n + "number"} for n in range(6)]
    model = models.load(without_dropout)
    config = trl.SFTConfig("out", **TRL_SETTINGS)
    trainer = trl.SFTTrainer(
        model, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=models.tokenizer()
    )
    trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset))).backward()

    renderer = Renderer(ModelFiles(str(without_dropout)))
    sequences = weigh([demonstration("row", row, renderer, chat_template=False) for row in rows])
    assert_same_gradients(our_gradients(without_dropout, sequences, Likelihood()), take_gradients(model))
