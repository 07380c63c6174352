"""Say whether a model fits and what to choose, from its config alone."""

import argparse

from hf_lowbit.hf.plan import plan_model
from hf_lowbit.planning.machine.described import on_device, resolve_hardware
from hf_lowbit.text.documents import check_extension, write_document
from hf_lowbit_cli.commands.options import config_from, leaves_width_open, print_report


def run(args: argparse.Namespace) -> None:
    if args.plan_output is not None:
        check_extension(args.plan_output)
    found = plan_model(
        args.model,
        config_from(args),
        at_own_width=leaves_width_open(args),
        hardware=on_device(resolve_hardware(args.hardware), args.device),
        context_length=args.context_length,
        batch_size=args.batch_size,
        trust_remote_code=args.trust_remote_code,
    )
    if args.plan_output is not None:
        write_document(args.plan_output, found.to_dict())
    print_report(found, args)
