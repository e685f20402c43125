"""Write a working environment or grader, with a recipe and a test, into a new folder."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=("env", "grader"), help="what to write")
    parser.add_argument("name", metavar="NAME", help="such as word_game")


def run(arguments: argparse.Namespace) -> None:
    from rl.workflows.scaffold import scaffold

    files = scaffold(arguments.kind, arguments.name)
    recipe = next(path for path in files if path.suffix == ".yaml")
    print("Wrote", ", ".join(map(str, files)))
    print(f"\n  pytest {recipe.parent}\n  rl check {recipe} --rewards\n  rl train {recipe}")
