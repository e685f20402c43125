"""The report's overview, curves and timeline, in a real browser."""

import pytest
import yaml
from playwright.sync_api import expect

from rl.config.stored import with_defaults
from tests.support.pages import add_evaluation, chart, go, is_drawn, made_run, opened, point_of, settle, written

STEPS, SPIKE, GAP = 1000, 617, range(200, 300)


def figures(step):
    norm = None if step in GAP and step != 250 else 100.0 if step == SPIKE else 1.0
    waited = {"wait_s": 5.3, "engine_idle_s": 1.6} if 9 <= step <= 16 else {"wait_s": 3.8, "engine_idle_s": 4.5}
    return {"grad_norm": norm, "step_s": 10.0, "train_s": 4.0, **waited}


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    run = made_run(tmp_path_factory.mktemp("long") / "run", STEPS, 0, figures=figures)
    add_evaluation(run, 0, {"a": [0.0] * 19 + [0.5]})
    add_evaluation(run, STEPS, {"a": [1.0] * 19 + [0.5]})
    return written(run.path)


def test_a_spike_of_one_step_is_drawn_whole_and_leads_to_its_episodes(browser, long_run):
    with opened(browser, long_run, "view=curves") as page:
        norm = chart(page, "Gradient norm")
        assert is_drawn(norm, SPIKE, 99) and not is_drawn(norm, SPIKE - 50, 99)
        expect(norm).to_contain_text(f"highest 100 at step {SPIKE}")
        x, y = point_of(norm, SPIKE, 95)
        page.mouse.move(x + 2, y)  # Several steps share a pixel, so nobody could hit it exactly.
        expect(page.locator("#tip")).to_have_text(f"step {SPIKE}: 100")
        page.mouse.click(x + 2, y)
        expect(page.locator("#stepFrom")).to_have_value(str(SPIKE))
        page.go_back()
        expect(chart(page, "Gradient norm")).to_be_visible()


def test_steps_without_an_update_are_a_gap_and_smoothing_is_told_apart(browser, long_run):
    with opened(browser, long_run, "view=curves&from=150&to=350") as page:
        norm = chart(page, "Gradient norm")
        assert [is_drawn(norm, step, 1) for step in (180, 225, 250, 275, 320)] == [True, False, True, False, True]
        go(page, "view=curves&from=600&to=640&smooth=5")
        assert is_drawn(norm, SPIKE, 20.8) and is_drawn(norm, SPIKE, 99)
        page.mouse.move(*point_of(norm, SPIKE, 50))
        expect(page.locator("#tip")).to_have_text(f"step {SPIKE}: 100, smoothed 20.8")


def test_zoom_and_axis_hold_for_every_chart_and_survive_a_reload(browser, long_run):
    def ranges():
        settle(page)
        script = "all => all.map(({plot}) => `${plot.scales.x.min} ${plot.scales.x.max}`)"
        return {tuple(map(float, ends.split())) for ends in page.locator(".plot").evaluate_all(script)}

    with opened(browser, long_run, "view=curves") as page:
        loss = chart(page, "Loss")
        page.mouse.move(*point_of(loss, 400, 0.5))
        page.mouse.down()
        page.mouse.move(*point_of(loss, 700, 0.5), steps=3)
        page.mouse.up()
        (zoom,) = ranges()
        assert zoom == pytest.approx((400, 700), abs=8)
        page.reload()
        assert ranges() == {zoom}
        for axis, end in (("minutes", 10 * STEPS / 60), ("tokens", 128 * STEPS)):
            page.select_option("#x", axis)
            assert ranges() == {(0, end)}
        assert is_drawn(chart(page, "Gradient norm"), 128 * SPIKE, 99)
        page.select_option("#figure", "weight_pause_s")
        expect(chart(page, "weight_pause_s")).to_be_visible()


def test_the_timelines_sentence_is_about_the_steps_that_it_shows(browser, long_run):
    with opened(browser, long_run, "view=time") as page:
        expect(page.locator("#advice")).to_contain_text("Steps 993 to 1,000: The learner waited 38%")
        go(page, "view=time&window=2")
        expect(page.locator("#advice")).to_contain_text("Steps 17 to 24")
        lanes = page.locator("#lanes .u-over").bounding_box()
        page.mouse.move(lanes["x"] + lanes["width"] / 4, lanes["y"] + 5)
        page.mouse.down()
        page.mouse.move(lanes["x"] + lanes["width"] / 2, lanes["y"] + 5, steps=3)
        page.mouse.up()
        settle(page)
        zoom = page.locator("#lanes").evaluate("own => [own.plot.scales.x.min, own.plot.scales.x.max]")
        assert zoom == pytest.approx([182.3, 200.8], abs=0.5)  # The bars run from 163.8 to 237.8 s.


def test_the_first_screen_says_what_was_trained_and_what_needs_attention(browser, long_run):
    with opened(browser, long_run) as page:
        for text in ("/project/small", "grpo", "toy (train.jsonl), graded by digits", "0.025 → 0.975"):
            expect(page.locator(".run").get_by_text(text)).to_be_in_viewport()
        expect(page.locator(".run")).to_contain_text("95% interval 0.875 to 1Training")
        bands = chart(page, "Held-out score, with its 95% interval").locator(".plot").evaluate("own => own.plot.data")
        assert bands[2:] == [[0.125, 1], [0, 0.875]]  # They were stored as 1.075 and -0.075.
        kinds = page.locator("[data-kind]").evaluate_all("all => all.map(own => own.dataset.kind)")
        assert kinds == ["cut off", "spike", "time"]
        page.locator("[data-kind='cut off'] a").click()
        expect(page.locator("#ending")).to_have_value("length")

        page.click("nav >> text=Recipe")
        expect(page.locator("#recipe tr", has_text="learner.lr")).to_contain_text("0.003")
        expect(page.locator("#recipe")).not_to_contain_text("learner.weight_decay")
        page.check("#defaults")
        expect(page.locator("#recipe")).to_contain_text("learner.weight_decay")


def test_runs_are_compared_without_the_keys_that_are_merely_newer(browser, tmp_path):
    old, new = (
        made_run(tmp_path / name, 16, 0, seed=seed, figures=figures) for seed, name in enumerate(("old", "new"))
    )
    new.write_recipe(yaml.safe_load(yaml.safe_dump(with_defaults(new.recipe()))))
    assert "episodes" in new.recipe().keys() - old.recipe().keys()
    for run, solved in ((old, 10), (new, 30)):
        add_evaluation(run, 16, {"a": [float(task < solved) for task in range(40)]})
    with opened(browser, written(old.path, new.path)) as page:
        rows = page.locator("#comparison tbody tr")
        assert rows.count() == 2 and rows.last.locator("td").all_text_contents() == ["seed", "0", "1"]
        expect(rows.first).to_contain_text("+0.500 (")

        go(page, "view=time&run=new")
        sentence = "Steps 9 to 16: The learner waited 53% of the time, and the engines 16%."
        expect(page.locator("#advice")).to_contain_text(sentence)
        expect(page.locator("#lanes .bar")).to_have_count(8)
        waiting = chart(page, "Share of time spent waiting")
        drawn = waiting.locator(".plot").evaluate("own => own.plot.series.slice(1).map(line => line.dash?.join(' '))")
        in_legend = [line.get_attribute("stroke-dasharray") for line in waiting.locator(".legend line").all()]
        assert drawn == in_legend == [None, "7 4", None, "7 4"]
