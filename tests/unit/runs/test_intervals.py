"""Confidence intervals keep to the range of what they measure."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl.runs.analysis.choice import Candidate
from rl.runs.analysis.statistics import interval, margin, paired, student_interval, weighted, within_range
from rl.runs.monitoring.display import score_text
from rl.workflows.sweep_table import summary

SCORES = st.integers(0, 8).map(lambda eighths: eighths / 8)


@given(st.lists(st.tuples(SCORES, SCORES), min_size=2, max_size=5))
def test_scores_from_0_to_1_bound_their_mean_and_their_differences_but_no_p_value(pairs):
    ours, theirs = (dict(enumerate(side)) for side in zip(*pairs, strict=True))
    low, high = interval(list(ours.values()))
    assert 0 <= low <= high <= 1
    found = paired(ours, theirs)
    for difference in (found, weighted([(0.5, found), (0.5, found), (0, found._replace(limit=math.inf))])):
        low, high = difference.interval(3)
        assert -1 <= low <= difference.mean <= high <= 1
        assert difference.p() == difference._replace(limit=math.inf).p()


def test_other_scores_keep_only_their_sign():
    assert interval([0, 0, 3, 10]) == (0, student_interval([0, 0, 3, 10])[1])
    assert interval([-0.1, -0.2, -9]) == (student_interval([-0.1, -0.2, -9])[0], 0)
    assert interval([-1, 0.5, 1]) == student_interval([-1, 0.5, 1])
    assert paired({"a": 5, "b": 0}, {"a": 0, "b": 1}).interval()[1] > 5


@pytest.mark.parametrize(
    ("values", "ends"),
    [([0, 0.5], (0, 1)), ([0, 0], (0, 1)), ([0.5, 2], (0, 3)), ([-0.5, 0], (-3, 0)), ([-1, 1], (-3, 3)), ([], (-3, 3))],
)
def test_a_stored_interval_is_cut_to_the_range_that_its_values_suggest(values, ends):
    assert within_range(-3, 3, values) == ends
    assert all(map(math.isnan, within_range(math.nan, math.nan, values)))


def row_of(values, **bounds):
    low, high = student_interval(values, **bounds)
    return {"score": sum(values) / len(values), "ci_low": low, "ci_high": high, "n": len(values), "samples": 1}


def test_an_interval_that_was_cut_looks_no_more_certain():
    before, after = [-0.1, -3, -0.2], [-0.1, -1, -0.1]
    cut, whole = (
        Candidate(1, {"sft": row_of(after, **bounds)}, {}).versus(
            Candidate(0, {"sft": row_of(before, **bounds)}, {}), "sft"
        )
        for bounds in ({"highest": 0.0}, {})
    )
    assert row_of(after, highest=0.0)["ci_high"] == 0 and cut.p() == pytest.approx(whole.p())
    assert margin(row_of([0, 1, 9], lowest=0.0)) == pytest.approx(margin(row_of([0, 1, 9])))
    assert "interval 0.00 to" in score_text(row_of(after, highest=0.0) | {"kl": 0.4, "failed": 0})


def test_a_sweeps_interval_over_two_seeds_keeps_to_the_range():
    def ends(name, *scores):
        runs = [
            {"status": "finished", "scores": {name: dict(zip(("mean", "ci_low", "ci_high"), score, strict=True))}}
            for score in scores
        ]
        found = summary({}, runs)["scores"][name]
        return found["ci_low"], found["ci_high"]

    unbounded = student_interval([0.2, 0.8])
    assert ends("toy", (0.2, 0.1, 0.3), (0.8, 0.7, 0.9)) == (0, 1)
    assert ends("signed", (0.2, -0.1, 0.5), (0.8, 0.7, 0.9)) == unbounded
    assert ends("training loss", (0.2, None, None), (0.8, None, None)) == (0, unbounded[1])


def test_an_interval_holds_an_estimate_that_lies_beyond_the_range():
    low, high = student_interval([0.02, 0.03, 0.04], highest=0.0)
    assert low < high == pytest.approx(0.03)
