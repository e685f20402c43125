"""The reference pages that docs/generate.py writes from the source."""

import pytest

import rl
from docs import generate
from rl.config.recipe import CheckpointConfig


@pytest.mark.parametrize("name", generate.PAGES)
def test_a_generated_page_is_current_and_describes_everything(name):
    is_current = (generate.DOCS / name).read_text(encoding="utf-8") == generate.render(name)
    assert is_current, f"docs/{name} is stale. Run `{generate.COMMAND}`, and commit the result."


def test_a_key_without_a_docstring_is_refused(monkeypatch):
    attributes = generate.attributes_of([CheckpointConfig])
    attributes["keep"] = attributes["keep"]._replace(doc="")
    monkeypatch.setattr(generate, "attributes_of", lambda classes: attributes)
    with pytest.raises(generate.Undocumented, match=r"CheckpointConfig\.keep has no description"):
        generate.key_table(CheckpointConfig, {})


def test_a_public_name_without_a_docstring_is_refused():
    with pytest.raises(generate.Undocumented, match=r"rl\.UNDESCRIBED has no description"):
        list(generate.name_blocks(__name__, "UNDESCRIBED", "rl.UNDESCRIBED"))


def test_a_public_name_that_is_in_no_group_is_refused(monkeypatch):
    monkeypatch.setattr(rl, "__all__", [*rl.__all__, "Ungrouped"])
    with pytest.raises(generate.Undocumented, match="differ in: Ungrouped"):
        generate.render("api.md")


def test_the_pages_do_not_depend_on_the_machine(monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:8265")
    assert "rl submit RECIPE [key=value ...] --address ADDRESS" in generate.render("commands.md")
    assert "| `concurrency` | integer | `os.cpu_count() or 1` |" in generate.render("keys.md")


UNDESCRIBED = dict[str, int]
