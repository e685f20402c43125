"""The `rl` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata

from rl.core.environment import called_from
from rl.core.errors import RunError, UserError
from rl.core.secrets import scrub

_COMMANDS = (
    "train",
    "sweep",
    "check",
    "preview",
    "submit",
    "scale",
    "report",
    "eval",
    "select",
    "export",
    "serve",
    "rollback",
    "tune-harness",
    "grade",
    "new",
    "list",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rl", description="Inflight: RL post-training for language models.")
    parser.add_argument("--version", action="version", version=metadata.version("inflight-rl"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"rl.cli.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A notebook's output is not.
        sys.stdout.reconfigure(errors="backslashreplace")  # Rows and replies may hold what the locale cannot encode.
    parser = build_parser()
    arguments, extra = parser.parse_known_args(argv)
    if extra and (not hasattr(arguments, "overrides") or any(item.startswith("-") for item in extra)):
        parser.error(f"unrecognised arguments: {' '.join(extra)}. Recipe keys are set as key=value.")
    if extra:  # argparse stops collecting at a flag.
        arguments.overrides += extra
    try:
        with called_from("command"):
            return arguments.run(arguments) or 0
    except (UserError, RunError) as error:
        print(scrub(str(error)), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except BrokenPipeError:  # As in `rl grade ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as error:
        print(str(error) or "Stopped.", file=sys.stderr)
        return 1
    except Exception:
        print(scrub(traceback.format_exc()), end="", file=sys.stderr)
        return 1


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped name such as quickstart")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as learner.lr=1e-5")
