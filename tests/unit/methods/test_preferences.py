"""Pairs and step labels: their rows, their losses against TRL's, and classifiers as graders."""

import pytest
import torch
import transformers

from rl.algorithms.credit import weigh
from rl.algorithms.preferences import Dpo, OutcomeReward, ProcessReward
from rl.core.errors import UserError
from rl.learner.scorer import Critic, Scorer
from rl.learner.step import Division, accumulate, score
from rl.methods.common.comparisons import labelled_steps, outcome_pair, pair_of, preference, steps_of
from rl.methods.recipes import method_of
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.classifier import RewardEncoder
from rl.workflows.loading import load_recipe
from rl.workflows.stage import prepare_stage
from tests.support import models
from tests.support.helpers import assert_same_gradients, episode, grade, take_gradients, write_rows
from tests.unit.algorithms.test_algorithms import TRL_SETTINGS

PAIRS = [
    {"prompt": f"What is the answer to question {n}?\n", "chosen": "hello world " * n + "7", "rejected": f"guess {n}"}
    for n in range(5)
]


def said(role, text):
    return {"role": role, "content": text}


def ours(scorer, sequences, objective, budget):
    scorer.choose_attention()
    return accumulate(scorer, sequences, objective, lambda loss, _: loss.backward(), Division(budget))


def trls(trainer):
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), take_gradients(trainer.model)


def save_classifier(folder, source, **settings):
    torch.manual_seed(1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, **{"num_labels": 1} | settings)
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("budget", [10_000, 12])
def test_dpo_is_trls_and_computes_each_prompt_once(tiny, tmp_path, budget):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    policy, reference = (models.perturb(models.load(tiny), 1, scale=scale) for scale in (0.01, 0))
    config = trl.DPOConfig(str(tmp_path), beta=0.3, **TRL_SETTINGS)
    data = datasets.Dataset.from_list(PAIRS)
    trainer = trl.DPOTrainer(policy, reference, config, train_dataset=data, processing_class=models.tokenizer())
    policy.eval()
    loss, gradients = trls(trainer)

    renderer, frozen = Renderer(ModelFiles(str(tiny))), Scorer(models.load(tiny))
    sequences = [preference("row", row, renderer, chat_template=False) for row in PAIRS]
    frozen.choose_attention()
    for sequence, outputs in zip(sequences, score(frozen, sequences, 1.0, Division(budget)), strict=True):
        sequence.fill("reference_logprobs", outputs["logprobs"])
    scorer = Scorer(models.perturb(models.load(tiny), 1, scale=0.01))
    sums = ours(scorer, weigh(sequences, "sequences"), Dpo(beta=0.3, batch_tokens=sum(map(len, sequences))), budget)
    assert sums["loss"] == pytest.approx(loss, rel=1e-4) and abs(loss - 0.693) > 0.01
    assert_same_gradients(take_gradients(scorer.policy.model), gradients)
    once = sum(int(sequence.paths[0].targets[0]) + len(sequence) for sequence in sequences)
    assert sums["nodes"] < once or budget == 12


def test_the_outcome_models_loss_is_trls(tiny, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    classifier, files = save_classifier(tmp_path / "reward", tiny), ModelFiles(str(tiny))
    rows = [{k: [said("user" if k == "prompt" else "assistant", v)] for k, v in row.items()} for row in PAIRS]
    config = trl.RewardConfig(str(tmp_path), center_rewards_coefficient=0.05, **TRL_SETTINGS)
    data = datasets.Dataset.from_list(rows)
    loss, gradients = trls(
        trl.RewardTrainer(classifier, config, train_dataset=data, processing_class=models.tokenizer())
    )

    scorer = Scorer(model := models.load(tiny), Critic(model, bias=False))
    scorer.critic.head.weight.data.copy_(classifier.score.weight)
    sequences = [outcome_pair("row", row, RewardEncoder(files, Renderer(files))) for row in PAIRS]
    sums = ours(scorer, weigh(sequences, "sequences"), OutcomeReward(centre=0.05, batch_tokens=10), 100)
    assert sums["loss"] == pytest.approx(loss, rel=1e-4)
    assert_same_gradients(take_gradients(model) | {"score.weight": scorer.critic.head.weight.grad}, gradients)


def test_a_process_model_is_read_in_grading_where_it_was_trained(tiny, tmp_path):
    classifier, files = save_classifier(tmp_path, tiny), ModelFiles(str(tiny))
    classifier.config.reward_kind = "process"
    classifier.save_pretrained(tmp_path)
    row = {"problem": "Question", "steps": ["hello", "guess 4", "world"], "label": 1}
    sequence = labelled_steps("row", row, RewardEncoder(files, Renderer(files)))
    scorer = Scorer(model := models.load(tiny), Critic(model, bias=False))
    scorer.critic.head.weight.data.copy_(classifier.score.weight)
    loss = ours(scorer, weigh([sequence]), ProcessReward(batch_tokens=2), 100)["loss"]

    (found,) = grade("reward_model", [episode("\n\n".join(row["steps"]))], model=str(tmp_path))
    right, wrong, _ = chances = [span.value for span in found.spans]
    assert loss == pytest.approx(-torch.tensor([right, 1 - wrong]).log().mean().item(), abs=1e-4)
    assert found.value == min(chances) and [(s.start, s.end) for s in found.spans] == [(0, 5), (7, 14), (16, 21)]


def test_a_batch_of_replies_gets_the_scores_that_transformers_gives_each_alone(tiny, tmp_path):
    classifier, texts = save_classifier(tmp_path, tiny), ["7", "hello world " * 9, ""]
    for text, found in zip(texts, grade("reward_model", list(map(episode, texts)), model=str(tmp_path)), strict=True):
        chat = [said("user", "Question"), said("assistant", text)]
        inputs = models.tokenizer().apply_chat_template(chat, return_tensors="pt")
        assert found.value == pytest.approx(classifier(**inputs).logits.item(), abs=1e-4)


def test_an_encoder_with_several_labels_rewards_the_one_that_is_named(project, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = transformers.BertConfig(vocab_size=models.VOCABULARY, id2label={0: "rude", 1: "kind"}, **sizes)
    (model := transformers.BertForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    (tokenizer := models.tokenizer(None)).save_pretrained(tmp_path)
    texts = ["hello", "guess the number " * 5]
    scores = grade("reward_model", list(map(episode, texts)), model=str(tmp_path), label="kind")
    for text, found in zip(texts, scores, strict=True):
        expected = model(**tokenizer("Question", text, return_tensors="pt")).logits.softmax(1)[0, 1]
        assert found.value == pytest.approx(expected.item(), abs=1e-4)
    (unnamed,) = grade("reward_model", [episode("hello")], model=str(tmp_path))
    assert unnamed.value is None and "rude, kind" in unnamed.error
    liked = "envs.toy.graders.liked={use: reward_model, model: taste, label: Kind}"
    with pytest.raises(UserError, match="rude, kind"):
        prepare_stage(load_recipe("recipe.yaml", [f"frozen.taste.model={tmp_path}", liked]))


def test_pairs_are_read_in_the_usual_forms():
    ask, good, bad = said("user", "Hi"), said("assistant", "Yes"), said("assistant", "No")
    assert pair_of("row", {"chosen": [ask, good], "rejected": [ask, bad]}) == ([ask], [good], [bad])
    assert pair_of("row", {"prompt": "Hi", "chosen": [ask, good], "rejected": [ask, bad]}) == ([ask], [good], [bad])
    opening = "\n\nHuman: Hi\n\nAssistant:"
    assert pair_of("row", {"chosen": f"{opening} Yes", "rejected": f"{opening} No"}, True) == (opening, " Yes", " No")
    assert steps_of("row", {"prompt": "Hi", "completions": list("abc"), "labels": [1, 0, 1]})[2] == [True, False]


@pytest.mark.parametrize(
    ("read", "row", "message"),
    [
        (pair_of, {"prompt": "Hi", "good": "a", "bad": "b"}, "this row has: prompt, good, bad"),
        (pair_of, {"chosen": "a", "rejected": "b"}, "no prompt"),
        (steps_of, {"prompt": "Hi", "steps": ["a"], "label": 1}, "first wrong one"),
        (steps_of, {"prompt": "Hi", "steps": ["a"], "labels": [True, False]}, "each of the 1 steps"),
    ],
)
def test_bad_rows_are_refused_with_their_place(read, row, message):
    with pytest.raises(UserError, match=f"pairs, line 2: .*{message}"):
        read("pairs, line 2", row)


def test_no_prompt_is_both_trained_and_held_out_and_length_alone_is_the_baseline(project):
    rows = [{"prompt": f"Q {n % 40}", "chosen": f"a long reply {n}", "rejected": str(n)} for n in range(120)]
    write_rows(project / "pairs.jsonl", [*rows, {"prompt": "Q", "chosen": "same", "rejected": "same"}])
    prepared = prepare_stage(
        load_recipe("recipe.yaml", ["stages.rm={use: reward_model, train: pairs.jsonl, eval_share: 0.3}"])
    )
    train, held_out = list(prepared.examples.values()), prepared.held_out_examples
    assert len(train) + len(held_out) == 120 and not {e.prompt for e in train} & {e.prompt for e in held_out}
    row = method_of(prepared.recipe).summarise(train, held_out, [{"values": torch.zeros(2).numpy()}] * len(held_out))
    assert (row["score"], row["n"]) == (0.5, len(held_out) / 3) and "1 pairs of equal replies" in prepared.notes[0]
    assert (row["baseline"]["name"], row["baseline"]["score"]) == ("length only", 1)


def test_a_held_out_prompt_is_not_trained_with_other_replies(project):
    pairs = [{"prompt": f"Topic {n // 3}", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(9)]
    write_rows(project / "pairs.jsonl", pairs[1:])
    write_rows(project / "held.jsonl", pairs[:1])
    stage = "stages.a={use: dpo, train: pairs.jsonl, eval: held.jsonl}"
    prepared = prepare_stage(load_recipe("recipe.yaml", [stage]))
    assert (len(prepared.examples), len(prepared.held_out_examples)) == (6, 1)


def test_no_part_of_a_prompt_is_lost_or_repeated():
    assert (
        pair_of("", {"instruction": "Sum up", "input": "Text", "chosen": "a", "rejected": "b"}, True)[0]
        == "Sum up\n\nText"
    )
    opening = "\n\nHuman: Hi\n\nAssistant:"
    assert pair_of("", {"chosen": f"{opening} a{opening} c", "rejected": f"{opening} b"}, True) == (
        opening,
        f" a{opening} c",
        " b",
    )


def test_a_reward_model_never_reads_reasoning(tiny):
    encoder = RewardEncoder(ModelFiles(str(tiny)), Renderer(ModelFiles(str(tiny))))
    with_it, without = ([{"role": "assistant", "content": text}] for text in ("<think>Hm.</think>3", "3"))
    assert encoder.outcome(with_it) == encoder.outcome(without)
