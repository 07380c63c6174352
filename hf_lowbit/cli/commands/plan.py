"""Say whether a model fits and what to choose, from its config alone."""

import argparse

from hf_lowbit.cli.dry_run import add_dry_run_arguments, print_plan
from hf_lowbit.cli.options import add_json_argument, add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_dry_run_arguments(parser)
    add_json_argument(parser)


def run(args: argparse.Namespace) -> None:
    print_plan(args)
