"""Score a recipe's model, or an OpenAI-compatible endpoint, on the held-out tasks, without training."""

import argparse
from pathlib import Path

from rl.cli import add_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--url", help="such as http://127.0.0.1:8000/v1; `model` is then the name there")
    parser.add_argument("--key-variable", metavar="NAME", default="OPENAI_API_KEY", help="holds the endpoint's key")
    parser.add_argument("--episodes", metavar="FILE", type=Path, help="write every episode here, as JSON Lines")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each environment")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.load import load_recipe
    from rl.stages.trial import evaluate_once

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    evaluate_once(recipe, arguments.url, arguments.key_variable, arguments.episodes, arguments.json)
