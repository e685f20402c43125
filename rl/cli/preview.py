"""Show a recipe's first rows as the model will see them, with the trained tokens marked. It loads no weights."""

import argparse
import json
import re
import sys
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from rl.cli import add_recipe
from rl.core.errors import UserError

if TYPE_CHECKING:
    from rl.workflows import preview

_DEFAULT_ROWS = 3
_TRAINED = "black on green"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--rows", type=int, metavar="N", help=f"of each data set (default: {_DEFAULT_ROWS}, or all with --json)"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")


def run(arguments: argparse.Namespace) -> None:
    from rl.methods.recipes import method_of
    from rl.workflows.preview import prepare_preview, previews

    if arguments.rows is not None and arguments.rows < 1:
        raise UserError(f"--rows is {arguments.rows}, so nothing would be shown.\nGive 1 or more.")
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    stages = prepare_preview(arguments.recipe, *arguments.overrides)
    for prepared in stages:
        stage = {"stage": prepared.recipe.stage_name} if len(stages) > 1 else {}
        if stage and not arguments.json:
            console.print(f"\nStage {stage['stage']}", style="bold underline")
        for line in [*prepared.notes, *(f"Warning: {warning}" for warning in prepared.warnings)]:
            print(line, file=sys.stderr)
        if not (prepared.examples or method_of(prepared.recipe).needs_envs):
            print("Its rows are not shown, since an earlier stage has yet to write them.", file=sys.stderr)
        for row in previews(prepared, arguments.rows or (None if arguments.json else _DEFAULT_ROWS)):
            if arguments.json:
                print(json.dumps(row.to_json() | stage, default=str))
            else:
                _show(row, console)


def _show(row: "preview.RowPreview", console: Console) -> None:
    sides = {"": row.texts} if row.rejected is None else {", chosen": row.texts, ", rejected": row.rejected}
    for side, texts in sides.items():
        for number, text in enumerate(texts, 1):
            part = f", sequence {number} of {len(texts)}" if len(texts) > 1 else ""
            console.print(_visible(f"\n{row.place}{side}{part}"), style="bold")
            console.print(_marked(text, has_colour=bool(console.color_system) and not console.no_color))
    if row.reference:
        answer = row.reference["answer"]
        console.print("The reply is sampled here." + ("" if answer is None else f" Reference: {answer!r}"), style="dim")


def _marked(text: "preview.Text", has_colour: bool) -> Text:
    marked = Text()
    for piece in text:
        shown = _visible(piece.text)
        if not piece.is_trained:
            marked.append(shown)
        elif has_colour:  # A line break has no colour of its own.
            marked.append(shown.replace("\n", "\u21b5\n"), _TRAINED)
        else:
            marked.append(f"\u27e6{shown}\u27e7")
    return marked


def _visible(text: str) -> str:
    """So that nothing in a row can steer the terminal."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], text)
