"""Say whether a model fits and what to choose, from its config alone."""

import argparse

from hf_lowbit_cli.dry_run import print_plan


def run(args: argparse.Namespace) -> None:
    print_plan(args)
