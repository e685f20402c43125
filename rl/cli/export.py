"""Write any step that a run has kept as a model that transformers and vLLM load."""

import argparse

import rl


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="RUN@STEP", help="a run's folder or URL; without @STEP, its last kept step")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="under LoRA, write the adapter instead of merging it")


def run(arguments: argparse.Namespace) -> None:
    rl.export(arguments.step, arguments.folder, adapter=arguments.adapter)
