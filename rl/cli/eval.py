"""Score models, a run's steps, variants of a recipe or an endpoint on the held-out tasks, and compare them."""

import argparse

import rl
from rl.cli import add_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add = parser.add_argument
    add("--model", action="append", default=[], help="a hub name, a folder, RUN or RUN@STEP; repeat it to compare")
    add("--variant", action="append", default=[], nargs="+", metavar=("NAME", "key=value"), help="also with these keys")
    add("--url", help="an OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1; models are then its names")
    add("--key-variable", metavar="NAME", default="OPENAI_API_KEY", help="holds the endpoint's key")
    add("--episodes", metavar="FILE", help="write every episode here, as JSON Lines")
    add("--json", action="store_true", help="print a line of JSON for each model, variant and environment")


def run(arguments: argparse.Namespace) -> None:
    rl.evaluate(
        arguments.recipe,
        *arguments.overrides,
        models=arguments.model,
        variants=[(name, changes) for name, *changes in arguments.variant],
        url=arguments.url,
        key_variable=arguments.key_variable,
        episodes=arguments.episodes,
        show="json" if arguments.json else "text",
    )
