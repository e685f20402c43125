"""`rl report`, in a real browser."""

import pytest
from playwright.sync_api import expect

from rl.cli import main
from tests.support import models
from tests.support.pages import STORED, add_evaluation, chromium, made_run, opened, record

MARKUP = [
    "<script>alert(1)</script>",
    "</script><img src=x onerror=alert(2)>",
    "<!--<script>",
    "</pre><h1>big</h1> &amp; $data ${script}",
    "<svg onload=alert(3)><a href='javascript:alert(4)'>a</a>",
    "<style>body{display:none}</style>\u2028",
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def report(*arguments):
    assert main(["report", *map(str, arguments)]) == 0


def test_whatever_a_model_wrote_stays_text(browser, tmp_path):
    run, everything = made_run(tmp_path / "<b>run", 1, 1), " ".join(MARKUP)
    replies = [
        record(MARKUP[1], MARKUP[0], n, text, 0.5, prompt=everything, error=text) for n, text in enumerate(MARKUP)
    ]
    run.write_episodes(2, [*replies, record("a", "lone", 0, "half a pair \ud83d", None, dropped=everything)])
    examples = [{"completion": text} for text in MARKUP]
    run.append("events", [{"step": 2, "kind": "same_reply", "text": everything, "examples": examples}])
    run.update_info(status="failed", error=everything)
    report(run.path)
    with opened(browser, run.path / "report.html") as page:
        assert page.locator(".episode .version").all_text_contents() == MARKUP
        assert page.locator("#events pre").all_text_contents() == MARKUP
        assert page.locator(".prompt pre").text_content() == page.locator(".run pre").text_content() == everything
        page.locator("#matches tbody tr").nth(6).click()
        expect(page.locator(".episode")).to_contain_text("half a pair")
        assert page.locator("main :is(img, h1, script, style, a)").count() == 0 and "<b>run" in page.title()


def test_episodes_are_filtered_and_shown_by_group_with_tokens_shaded_by_version(browser, tmp_path, tiny):
    run, tokenizer = made_run(tmp_path / "run", 30, 4), models.tokenizer()
    run.write_recipe(run.recipe() | {"model": str(tiny)})
    old, new = (tokenizer.encode(text, add_special_tokens=False) for text in ("What is 明", "天? 12"))
    versions = [29] * len(old) + [30] * len(new)
    run.write_episodes(31, [record("a", "x", 0, "What is 明天? 12", 1.0, versions, old + new)])
    add_evaluation(run, 30, {"a": [1.0, 0.0, 1.0]})
    report(run.path)
    with opened(browser, run.path / "report.html") as page:
        count = page.locator("#count")
        expect(count).to_have_text("1 to 10 of 961 episodes")
        expect(page.locator(".run")).to_contain_text("interrupted")
        page.select_option("#flag", label="updated in flight")
        expect(count).to_have_text("1 to 1 of 1 episodes")
        pieces = page.locator(".version")
        assert pieces.all_text_contents() == ["What is 明", "天? 12"]
        assert len(set(pieces.evaluate_all("all => all.map(piece => piece.style.background)"))) == 2
        page.select_option("#flag", label="any")
        page.select_option("#env", "b")
        for name, value in (("step-from", "3"), ("step-to", "7"), ("reward-from", "0.7")):
            page.fill(f"#{name}", value)
        expect(count).to_have_text("1 to 10 of 20 episodes")
        page.click("text=Next")
        expect(count).to_have_text("11 to 20 of 20 episodes")
        page.locator("#matches tbody tr").last.click()
        expect(page.locator("#group h3")).to_have_text("Step 3, b, task 3-3")
        expect(page.locator(".episode")).to_have_count(8)
        expect(page.locator(".episode.chosen .scores")).to_contain_text("right 0.875")
        page.select_option("#split", label="held-out tasks")
        expect(count).to_have_text("No episode matches")


def test_runs_are_compared_and_a_large_one_is_thinned_to_whole_groups(browser, tmp_path):
    runs = [made_run(tmp_path / name, 5, 20, words=100, seed=seed) for seed, name in enumerate(("one", "two"))]
    for run, solved in zip(runs, (10, 30), strict=True):
        add_evaluation(run, 5, {"a": [float(task < solved) for task in range(40)]})
    report(*(run.path for run in runs), "--to", tmp_path / "both.html", "--max-mb", 0.2)
    assert (tmp_path / "both.html").stat().st_size < 0.3e6
    with opened(browser, tmp_path / "both.html") as page:
        assert page.locator("#comparison tbody tr").last.locator("td").all_text_contents() == ["seed", "0", "1"]
        expect(page.locator("#comparison")).to_contain_text("+0.500 (")
        expect(page.locator("#matches")).to_contain_text("of the run's 840")
        expect(page.locator(".episode")).to_have_count(8)
        loss = page.locator("svg[aria-label=Loss]")
        page.select_option("#axis", label="minutes")
        expect(loss.locator("polyline")).to_have_count(2)
        loss.hover()
        expect(page.locator("#tip")).to_contain_text("two, step")


def test_a_stored_run_and_one_that_is_just_starting_have_reports(browser, tmp_path):
    report(STORED, "--to", tmp_path / "stored.html")
    with opened(browser, tmp_path / "stored.html") as page:
        expect(page.locator("#lanes rect")).to_have_count(5)
        expect(page.locator("#count")).to_contain_text("of 80 episodes")
    report(made_run(tmp_path / "new", 0, 0).path)
    with opened(browser, tmp_path / "new/report.html") as page:
        expect(page.locator("#learning")).to_contain_text("No figures yet")


def test_a_folder_of_runs_is_not_a_run(capsys):
    assert main(["report", str(STORED.parent)]) == 2 and f"Did you mean {STORED}?" in capsys.readouterr().err
