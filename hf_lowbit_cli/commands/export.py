"""Write a packed checkpoint in a format that needs no plugin."""

import argparse

from hf_lowbit_cli.commands.options import print_report
from hf_lowbit_cli.convert.exporting import export


def run(args: argparse.Namespace) -> None:
    result = export(
        args.packed, args.out, args.format, overwrite=args.overwrite, trust_remote_code=args.trust_remote_code
    )
    print_report(result, args)
