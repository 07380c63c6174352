"""The `hf-lowbit` command. Each module of `commands` has `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from hf_lowbit.cli import commands

TRACEBACK_VARIABLE = "HF_LOWBIT_TRACEBACK"


def add_commands(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)


def run_command(args: argparse.Namespace) -> int:
    """Runs the parsed command and returns its exit status. An error is one message, with no traceback."""
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        print(f"hf-lowbit: error: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hf-lowbit", description="Run Transformers models in 2 to 8 bits.")
    add_commands(parser)
    return run_command(parser.parse_args(argv))
