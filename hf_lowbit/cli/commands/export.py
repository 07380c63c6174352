"""Write a packed checkpoint in a format that needs no plugin."""

import argparse

from hf_lowbit.cli.options import add_json_argument, print_report
from hf_lowbit.convert.exporting import FORMATS, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packed", metavar="PACKED", help="a packed checkpoint: a folder or a Hub id")
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument(
        "--format",
        required=True,
        choices=FORMATS,
        help="compressed-tensors for vLLM and stock Transformers (needs a portable checkpoint), or an ordinary model",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the checkpoint in OUT")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> None:
    result = export(
        args.packed, args.out, args.format, overwrite=args.overwrite, trust_remote_code=args.trust_remote_code
    )
    print_report(result, args)
