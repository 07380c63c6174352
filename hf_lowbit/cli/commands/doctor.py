"""Show this machine's profile and which back ends work on it."""

import argparse

from hf_lowbit.cli.options import print_report
from hf_lowbit.planning.checkup import check_this_machine


def run(args: argparse.Namespace) -> None:
    print_report(check_this_machine(), args)
