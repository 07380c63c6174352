"""Show this machine's profile and which back ends work on it."""

import argparse

from hf_lowbit.planning.checkup import check_this_machine
from hf_lowbit_cli.commands.options import print_report


def run(args: argparse.Namespace) -> None:
    print_report(check_this_machine(), args)
