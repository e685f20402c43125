"""Finding and reading episodes, in a real browser. A file and a server must give the same."""

import pytest
from playwright.sync_api import expect

from rl.core.types import Score
from rl.runs.storage.records import score_to_json
from tests.support import models
from tests.support.pages import add_evaluation, go, made_run, opened, record, served, settle, written

MARKUP = [
    "<script>alert(1)</script>",
    "</script><img src=x onerror=alert(2)>",
    "<!--<script>",
    "</pre><h1>big</h1> &amp; $summary ${script}",
    "<svg onload=alert(3)><a href='javascript:alert(4)'>a</a>",
    "<style>body{display:none}</style>\u2028",
]
EVERYTHING = " ".join(MARKUP)
NAME = "<img src=x onerror=alert(5)> & run=#"
VIEWS = ("overview", "curves", "episodes", "tasks", "time", "recipe")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Thirty plain steps, then one of special cases and one of markup. Its tokenizer is gone."""
    run = made_run(tmp_path_factory.mktemp("episodes") / NAME, 30, 4)
    envs = {"a": {"use": "dataset", "graders": {"right": {}, "style": {}}}, "b": {"use": MARKUP[1], "graders": {}}}
    run.write_recipe(run.recipe() | {"envs": envs})
    special = [record("a", "7-0", n, text, 1.0) for n, text in enumerate(('He said "Ünïcode\\n"', "plain", "long"))]
    special[0]["scores"]["style"] = score_to_json(Score(0.25, parts={"text": 0.5}))
    special[1]["scores"]["style"] = score_to_json(Score(0.0, "it timed out"))
    special[2] |= {"truncated": True}
    run.write_episodes(31, special)
    replies = [record(MARKUP[1], MARKUP[0], n, own, 0.5, prompt=EVERYTHING, error=own) for n, own in enumerate(MARKUP)]
    run.write_episodes(32, [*replies, record("a", "lone", 0, "half a pair \ud83d", None, dropped=EVERYTHING)])
    examples = [{"completion": text} for text in MARKUP]
    run.append("events", [{"step": 2, "kind": "same_reply", "text": EVERYTHING, "examples": examples}])
    run.update_info(status="failed", error=EVERYTHING)
    for step, scores in ((0, [0, 0, 1, 1]), (10, [1, 0, 1, 1]), (30, [1, 1, 0, 1])):
        add_evaluation(run, step, {"a": scores, MARKUP[1]: [1, 0]})
    return run


@pytest.fixture(scope="module", params=["file", "server"])
def address(request, run):
    if request.param == "file":
        yield written(run.path)
    else:
        with served(run.path) as address:
            yield address


def test_markup_in_a_reply_a_task_or_a_runs_name_stays_text(browser, address):
    with opened(browser, address) as page:
        assert page.locator("#events pre").all_text_contents() == MARKUP
        assert page.locator(".run pre").text_content() == EVERYTHING and NAME in page.title()
        go(page, "view=episodes&together=1")
        assert page.locator(".episode .sampled").all_text_contents() == MARKUP
        assert page.locator(".prompt pre").text_content() == EVERYTHING
        page.locator("#matches tbody tr").nth(6).click()
        expect(page.locator(".episode")).to_contain_text("half a pair")
        for view in VIEWS:
            go(page, f"view={view}&shade=surprise&text={MARKUP[1]}&env={MARKUP[1]}&x=constructor&order=toString")
            assert page.locator("body :is(img, h1, style, a[href^=javascript]), main script").count() == 0


def test_episodes_are_searched_and_filtered(browser, address):
    def found(state):
        go(page, f"view=episodes&{state}")
        return page.locator("#matches tbody tr").evaluate_all("all => all.map(row => row.id.slice(6))")

    with opened(browser, address, "view=episodes") as page:
        count = page.locator("#count")
        if address.startswith("http"):
            expect(count).to_have_text("1 to 20 of 106 episodes in the newest 5 of 32 steps")
            page.click("text=Count all")
        expect(count).to_have_text("1 to 20 of 970 episodes")
        page.fill("#text", 'said "üNÏcode\\n')
        expect(count).to_have_text("1 to 1 of 1 episode")
        settle(page)
        assert page.evaluate("[...CSS.highlights.get('found')].map(String)") == ['said "Ünïcode\\n']
        assert found("text=TIMED+out") == found("grader=style&flag=grader+error") == ["31-0-1"]
        assert found("text=finish_reason") == found("grader=right&flag=grader+error&stepTo=31") == []
        assert found("grader=style&scoreFrom=0.1") == ["31-0-0"]
        assert found("ending=length") == ["31-0-2"]
        assert found("task=7-0&scoreFrom=0.8") == ["31-0-0", "31-0-1", "31-0-2", "7-0-7"]
        assert found("stepTo=2&env=b&order=highest")[:4] == ["2-8-7", "2-24-7", "1-8-7", "1-24-7"]

        found("stepFrom=3&stepTo=8&env=b&flag=misspelt")
        page.type("#scoreFrom", "0.")
        page.wait_for_url("**scoreFrom=0")  # Someone who types slowly.
        page.keyboard.type("7")
        expect(count).to_contain_text("of 24 episodes")
        page.click("nav >> text=Recipe")
        page.click("nav >> text=Episodes")
        page.click("text=Next")
        expect(count).to_have_text("21 to 24 of 24 episodes")
        page.locator("#matches tbody tr").last.click()
        for _ in ("as chosen", "after a reload"):
            expect(page.locator("#group h3")).to_have_text("Step 3, b, task 3-3")
            expect(page.locator(".members button")).to_have_count(8)
            expect(page.locator(".members")).to_be_in_viewport()
            expect(page.locator(".episode .scores")).to_have_text("right 0.875")
            expect(page.locator("#scoreFrom")).to_have_value("0.7")
            page.reload()
        reply, reference = (page.locator(selector).bounding_box() for selector in (".reply", ".reference"))
        assert reference["y"] == reply["y"] and reference["x"] > reply["x"]
        expect(page.locator(".reference pre")).to_have_text("Answer to Question")


def test_a_task_is_followed_through_the_evaluations(browser, address):
    with opened(browser, address, "view=episodes&split=eval&task=2") as page:
        page.click("text=This task at each evaluation")
        expect(page.locator("#tally")).to_have_text("From step 0 to step 30: 2 gained, 1 lost, 1 unchanged.")
        expect(page.locator("#tasks tbody tr").first).to_contain_text("lost1 → 0Question 2")
        expect(page.locator("#followed .members button")).to_have_text(["1step 0", "1step 10", "0step 30"])
        expect(page.locator("#followed .sampled")).to_have_text(["At step 0", "At step 30"])
        page.click("#evaluation-10")
        expect(page.locator("#tally")).to_have_text("From step 0 to step 10: 1 gained, 0 lost, 3 unchanged.")
        expect(page.locator("#followed .sampled")).to_have_text(["At step 0", "At step 10"])


def test_the_keyboard_keeps_its_place_and_a_narrow_window_its_columns(browser, address):
    def focused():
        settle(page)
        return page.evaluate("document.activeElement.id")

    with opened(browser, address, "view=episodes&stepTo=1", width=380, color_scheme="dark") as page:
        page.focus("#match-1-0-0")
        page.keyboard.press("ArrowDown")
        assert focused() == "match-1-0-1" and "episode=1-0-1" in page.url
        for control in ("member-5", "next", "next", "view-tasks", "task-1"):  # The second `next` is at the last page.
            page.focus(f"#{control}")
            page.keyboard.press("Enter")
            assert focused() == control
        for view in VIEWS:
            go(page, f"view={view}&stepTo=1")
            assert page.evaluate("document.documentElement.scrollWidth") == 380
            assert all(cell.bounding_box()["width"] >= 150 for cell in page.locator(".preview").all()[:1])


def test_tokens_are_shaded_by_version_up_to_the_one_that_ends_the_reply(browser, tmp_path, tiny):
    run, tokenizer = made_run(tmp_path / "run", 1, 0), models.tokenizer()
    run.write_recipe(run.recipe() | {"model": str(tiny)})
    old, new = (tokenizer.encode(text, add_special_tokens=False) for text in ("What 🙂 明", "天? 12"))
    versions = [1] * len(old) + [2] * len(new) + [3]
    run.write_episodes(1, [record("a", "x", 0, "What 🙂 明天? 12", 1.0, versions, [*old, *new, models.EOS])])
    with opened(browser, written(run.path), "view=episodes&flag=updated+in+flight") as page:
        pieces = page.locator(".version")
        assert pieces.all_text_contents() == ["What 🙂 明", "天? 12", "<|end|>"]
        assert len(set(pieces.evaluate_all("all => all.map(piece => piece.style.background)"))) == 3
        expect(pieces.last).to_be_visible()
        page.select_option("#shade", "entropy")
        expect(page.locator(".episode")).to_contain_text("This episode has no such figures")


def test_a_large_run_is_thinned_to_whole_groups_and_those_with_faults_stay(browser, tmp_path, capsys):
    run = made_run(tmp_path / "run", 5, 20, words=100)
    sound = [record("a", str(task), 0, f"{hash(str(task))}" * 9, 1.0) for task in range(400)]
    run.write_episodes(6, [*sound, record("a", "last", 0, "", None, error="It broke")])
    for step in (0, 3, 6):
        add_evaluation(run, step, {"a": [float(step > 0)] * 50})
    written(run.path, "--max-mb", 0)
    bare = (run.path / "report.html").stat().st_size
    with opened(browser, written(run.path, "--max-mb", 0.1), "view=episodes&flag=grader+error") as page:
        assert 0.08e6 < (run.path / "report.html").stat().st_size - bare < 0.102e6
        expect(page.locator("#group h3")).to_have_text("Step 6, a, task last")
        expect(page.locator("#matches")).to_contain_text("holds only some of the episodes")
        go(page, "view=episodes&stepTo=1")
        expect(page.locator(".members button")).to_have_count(8)
        go(page, "view=tasks")
        expect(page.locator("#followed .sampled")).to_have_text(["At step 0", "At step 6"])
    assert "--serve" in capsys.readouterr().out
