"""How the report cuts replies into tokens, orders an episode's turns, and skims its files."""

import gzip
import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from rl.config.stored import with_defaults
from rl.runs.folder import RunFolder
from rl.runs.report import single_file
from rl.runs.report.contents import Contents
from rl.runs.report.index import skim_groups
from rl.runs.report.recipes import settings
from rl.runs.report.tokens import Speller
from rl.runs.report.transcript import turns_of
from tests.support import models
from tests.support.pages import STORED, made_run, record


def speller(tmp_path, model):
    run = made_run(tmp_path / "run", 0, 0)
    run.write_recipe({"model": str(model)})
    return Speller(run, pytest.fail)


def spelled(speller, text, ids):
    return speller.tokens({"text": text, "sampled_ids": ids, "versions": [], "logprobs": [], "finish_reason": "stop"})


def test_any_ids_are_cut_where_decoding_each_prefix_would_cut_them(tmp_path, tiny):
    own, tokenizer, chance = speller(tmp_path, tiny), models.tokenizer(), random.Random(0)
    for _ in range(200):
        ids = chance.choices(range(3, len(tokenizer)), k=20)  # Many are bytes that make no character.
        ids += tokenizer.encode("".join(chance.choices("é明🙂 a\n", k=6)), add_special_tokens=False)
        text = tokenizer.decode(ids)
        tokens = spelled(own, text, [*ids, models.EOS])
        assert (sum(tokens["lengths"]), tokens["beyond"], tokens["isEstimate"]) == (len(text), ["<|end|>"], False)
        for count in range(len(ids)):
            if not (prefix := tokenizer.decode(ids[:count])).endswith("\ufffd"):
                assert sum(tokens["lengths"][:count]) == len(prefix)
    assert spelled(own, "of another tokenizer", [5, 6, 7])["isEstimate"]


def test_sentencepiece_keeps_its_spaces_and_a_stop_string_may_begin_within_a_token(tmp_path):
    backend = Tokenizer(BPE({"▁one": 0, "▁two": 1, "s.": 2, "▁": 3}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path / "model")
    tokens = spelled(speller(tmp_path, tmp_path / "model"), "one  twos", [0, 3, 1, 2])
    assert (tokens["lengths"], tokens["isEstimate"]) == ([3, 1, 4, 1], False)


def test_a_harness_that_switches_contexts_has_each_message_shown_once():
    def call(reply, *texts):
        roles = {"?": "user", "!": "assistant"}
        messages = [{"role": roles[text[-1]], "content": text} for text in texts]
        return {"messages": messages, "text": reply, "train": True, "finish_reason": "stop", "opened_reasoning": False}

    calls = [call("a!", "main?"), call("b!", "side?"), call("c!", "main?", "a!", "next?")]
    calls += [call("d!", "main?", "a!", "next?", "edited!", "last?"), call("e!", "side?")]
    turns = turns_of({"calls": calls, "info": {"delegations": 3}}, calls[0]["messages"])
    assert [turn.get("note") or turn["text"] for turn in turns] == [
        *("a!", "Context 2 begins", "side?", "b!", "Back in context 1", "next?", "c!", "edited!", "last?", "d!"),
        *("Context 3 begins, keeping 1 of the messages of context 2", "e!"),
    ]


def test_skimming_drops_the_bulk_but_no_text_and_passes_over_other_rows(tmp_path):
    run, text = made_run(tmp_path / "run", 0, 0), '"logprobs": [1, 2]'
    run.write_episodes(1, [{"of": "a plugin"}, record("a", "x", 0, text, 1.0)])
    ((line, (skimmed,)),) = skim_groups(run.episodes_path(1))
    assert (line, skimmed["calls"][0]["text"], skimmed["calls"][0]["logprobs"]) == (1, text, [])


def test_a_section_that_was_switched_on_is_shown_although_its_keys_are_defaults():
    recipe = with_defaults(RunFolder(STORED).recipe())
    recipe["algorithm"]["refill"] = {"grader": None, "max_batches": 20}
    shown = {setting["key"] for setting in settings(recipe) if not setting["isDefault"]}
    assert {"algorithm.refill.max_batches", "learner.lr"} <= shown and not {"algorithm.critic", "eval.every"} & shown


def test_a_pipelines_stage_without_steps_is_only_in_its_table(tmp_path):
    pipeline = RunFolder(tmp_path)
    pipeline.update_info(stages=["train", "select"])
    (tmp_path / "stages").mkdir()
    made_run(tmp_path / "stages/train", 1, 0)
    made_run(tmp_path / "stages/select", 0, 0).rewind(-1)
    assert list(Contents([pipeline], pytest.fail).runs) == ["train"]


def test_a_step_for_which_a_file_has_no_room_is_not_read(tmp_path):
    run, warnings = made_run(tmp_path / "run", 3, 1, words=100), []
    run.episodes_path(2).write_bytes(gzip.compress(b"damaged\n"))
    single_file.write_report([run], tmp_path / "report.html", 0.006, warnings.append)
    assert "Only some episodes of run fit" in warnings[-1]
