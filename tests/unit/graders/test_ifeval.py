import json

import pyarrow
import pyarrow.parquet
import pytest

import rl
from rl_graders.ifeval import ifeval
from rl_graders.ifeval_checks import CHECKS
from tests.support.helpers import episode, grade, public_data, read_rows

ENGLISH, GERMAN = "the weather is lovely this morning", "das wetter ist heute morgen wunderbar"
# The arguments, a reply that meets the instruction, and one that does not.
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        "GO on, NOW",
        "WELL-KNOWN Words",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), GERMAN.upper()),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize()),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "Say hi. Hi!", "Hi! Say hi."),
    "combination:two_responses": ({}, "One\n******\nTwo", "One\n******\nOne"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] at [place]", "[name] at [place"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye\np. s. Call", "Bye, pass."),
    "detectable_format:constrained_response": ({}, "My answer is no.", "My answer is no. My answer is yes."),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2 b",
        "Part 1 a Part b",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Title**\n* a\n- b", "* a\n* b\n* c"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* and **b**", "*a* and * *"),
    "detectable_format:title": ({}, "<<Rain>>", "<< >>"),
    "keywords:existence": ({"keywords": ["c++", "rust"]}, "C++ and Rust", "C and Rust"),
    "keywords:forbidden_words": ({"forbidden_words": ["rock"]}, "A rocket", "A Rock."),
    "keywords:frequency": ({"keyword": "war", "relation": "less than", "frequency": 2}, "War", "War, war"),
    "keywords:letter_frequency": ({"letter": "#", "let_relation": "at least", "let_frequency": 2}, "#a #b", "#a b"),
    "language:response_language": ({"language": "de"}, GERMAN, "12345"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'First\n\n"Then, more"',
        "Then\n\nmore",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a\n***\n***\nb"),
    "length_constraints:number_sentences": (
        {"relation": "less than", "num_sentences": 3},
        "Dr. Lee paid 3.50 today. Why?",
        "Go. Now! Please",
    ),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3}, "a b c", "a - b"),
    "punctuation:no_comma": ({}, "a b", "a, b"),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, "Done. Any questions?\n", "Any questions? Bye"),
    "startend:quotation": ({}, '"a\nb"', '"'),
}


def asked(reply, *names):
    return episode(reply, instruction_id_list=list(names), kwargs=[CASES[name][0] for name in names])


@pytest.mark.parametrize("name", CHECKS)
def test_each_instruction_tells_replies_apart(name):
    _, good, bad = CASES[name]
    assert [ifeval(asked(reply, name)).value for reply in (good, bad, " ")] == [1, 0, 0]


def test_partial_credit_is_an_option_in_the_runner():
    half = asked("<think>a, b</think>No title", "punctuation:no_comma", "detectable_format:title")
    parts = {"instructions": 0.5, "punctuation": 1, "detectable_format": 0}
    assert ifeval(half) == rl.Score(0, parts=parts)
    assert grade("ifeval", [half], processes=1, partial=True) == [rl.Score(0.5, parts=parts)]


def test_parquet_nulls_floats_and_json_cells_change_nothing(tmp_path):
    rows = [
        {"instruction_id_list": [name], "kwargs": [{k: float(v) if isinstance(v, int) else v for k, v in args.items()}]}
        for name, (args, _, _) in CASES.items()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    saved = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    assert len(saved) == 25 and None in saved[0]["kwargs"][0].values()
    for row, (_, good, bad) in zip(saved, CASES.values(), strict=True):
        for data in (row, {column: json.dumps(value) for column, value in row.items()}):
            assert [ifeval(episode(reply, **data)).value for reply in (good, bad)] == [1, 0]


def test_a_doubtful_language_always_gets_one_verdict():
    assert len({ifeval(asked("die post", "language:response_language")).value for _ in range(20)}) == 1


@pytest.mark.parametrize(
    ("names", "arguments", "cause"),
    [
        (["keywords:rhyme"], [{}], "does not know the instruction 'keywords:rhyme'"),
        (["keywords:existence"], [{}], "keywords: Field required"),
        (["length_constraints:number_words"], [{"relation": "about", "num_words": 3}], "'at least'"),
        (["language:response_language"], [{"language": "xx"}], "cannot be detected"),
        (["punctuation:no_comma"], [], "0 entries"),
        ([], [], "at least one"),
        ("punctuation:no_comma", [{}], "JSON list"),
    ],
)
def test_a_bad_row_is_refused_whatever_the_reply(names, arguments, cause):
    with pytest.raises(rl.UserError, match=cause):
        ifeval(episode("", instruction_id_list=names, kwargs=arguments))


def test_gpt4_scores_as_in_the_paper():
    replies = {row["prompt"]: row["response"] for row in read_rows(public_data("ifeval/gpt4_responses.jsonl"))}
    rows = [row for row in read_rows(public_data("ifeval/input_data.jsonl")) if row["prompt"] in replies]
    scores = [ifeval(episode(replies[row["prompt"]], **row)) for row in rows]
    counts = [len(row["kwargs"]) for row in rows]
    met = sum(score.parts["instructions"] * count for score, count in zip(scores, counts, strict=True))
    assert sum(score.value for score in scores) / len(rows) == pytest.approx(0.769, abs=0.01)
    assert met / sum(counts) == pytest.approx(0.836, abs=0.01)


def tulu_score(reference, reply):
    task = rl.Task("t", "Write.", {"ground_truth": reference})
    return rl.testing.grade(ifeval, rl.Episode.from_text(task, reply)).value


@pytest.mark.parametrize(
    ("reference", "good", "bad"),
    [
        ('{"func_name": "validate_lowercase", "N": null}', "ok then", "Ok then"),
        ('{"func_name": "validate_word_constraint", "N": 3, "quantifier": "around"}', "a b c d", "a b c d e"),
        ('{"func_name": "verify_keyword_frequency", "word": "tea", "N": 1}', "Tea, steam", "tea tea"),
        ('{"func_name": "verify_bullet_points", "N": 2, "word": null}', "* a\n* b", "* a"),
        ('{"func_name": "validate_choice", "options": ["yes", "no"]}', "Yes.", "y"),
        ({"func_name": "verify_keywords", "keyword_list": ["tea"]}, "tea", "coffee"),
        ("[{'instruction_id': ['punctuation:no_comma', 'startend:quotation'], 'kwargs': [None, None]}]", '"a"', '"a,"'),
    ],
)
def test_the_constraints_of_tulu(reference, good, bad):
    assert (tulu_score(reference, good), tulu_score(reference, bad), tulu_score(reference, "")) == (1, 0, 0)


@pytest.mark.parametrize("reference", ['{"func_name": "rhymes"}', "[{'instruction_id': ['rhymes'], 'kwargs': [None]}]"])
def test_a_constraint_of_tulu_that_is_not_known_is_refused_by_name(reference):
    with pytest.raises(rl.UserError, match="rhymes"):
        tulu_score(reference, "a")
