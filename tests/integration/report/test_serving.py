"""`rl report --serve`, and the command's refusals."""

import socket

import httpx
import pytest
from playwright.sync_api import expect

from rl.cli import main
from rl.runs.folder import RunFolder
from tests.support.pages import STORED, chart, chromium, go, opened, record, served


def test_a_run_is_followed_as_it_goes_on_and_goes_back(tmp_path):
    def add_step(step, reply, looks=True):
        run.write_episodes(step, [record("a", "x", 0, reply, 1.0)])
        run.append("metrics", [like | {"step": step, "elapsed_s": step, "loss": step}])
        if looks:
            page.evaluate("follow()")  # Sooner than its timer would.

    run, stored = RunFolder(tmp_path / "run"), RunFolder(STORED)
    like = stored.rows("metrics")[-1]
    with run.locked(), served(run.path) as address, chromium() as browser, opened(browser, address) as page:
        expect(page.locator("main")).to_contain_text("No figures yet")
        expect(page.locator(".run .chip")).to_have_text("starting")
        run.update_info(**stored.info())
        run.write_recipe(stored.recipe())
        go(page, "view=curves&to=5")
        page.focus("#smooth")
        for step in (1, 2):
            add_step(step, f"Reply {step}", looks=False)
        with (run.path / "metrics.jsonl").open("a") as file:
            file.write('{"step": 3, "elap')  # It is being written.
        expect(chart(page, "Loss")).to_contain_text("highest 2 at step 2", timeout=60_000)
        assert page.evaluate("document.activeElement.id") == "smooth" and page.url.endswith("to=5")

        go(page, "view=episodes")
        expect(page.locator(".sampled")).to_have_text("Reply 2")
        run.rewind(1)
        add_step(2, "Trained again")
        expect(page.locator(".sampled")).to_have_text("Trained again")
        add_step(3, "Reply 3")
        expect(page.locator("#newer")).to_be_in_viewport()
        expect(page.locator(".sampled")).to_have_text("Trained again")  # It does not change under the reader.
        page.click("#newer")
        expect(page.locator("#matches .preview")).to_contain_text(["Reply 3", "Trained again", "Reply 1"])
        go(page, "view=overview")
        expect(page.locator("#events")).to_contain_text("Step 2 was undone")

        run.episodes_path(1).write_bytes(b"not gzip")
        go(page, "view=episodes&episode=1-0-0&stepFrom=2")
        expect(page.get_by_role("alert")).to_contain_text("step-000001.jsonl.gz is damaged")

        assert httpx.get(address, headers={"Host": "rebound.example"}).status_code == 403
        for query in ("run=../other&split=train&step=1", "run=run&split=..&step=1", "run=run&split=train&step=x", ""):
            assert httpx.get(f"{address}index?{query}").status_code == 400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([STORED.parent], f"Did you mean {STORED}?"),
        ([STORED.parent, "--serve"], f"Did you mean {STORED}?"),
        ([STORED, "--serve", "--to", "x.html"], "--serve writes no file"),
        ([STORED, "--port", 8000], "Add --serve"),
        ([STORED, "--serve", "--port", 70000], "Give 1 to 65535"),
        ([STORED, "--serve", "--port", "TAKEN"], "cannot be used"),
    ],
)
def test_wrong_arguments_are_refused_with_a_remedy(arguments, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [str(word).replace("TAKEN", str(taken.getsockname()[1])) for word in arguments]
        assert main(["report", *words]) == 2 and message in capsys.readouterr().err
