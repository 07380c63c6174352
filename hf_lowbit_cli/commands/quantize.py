"""Quantize a model into a folder, with its tokenizer and a model card, and optionally push it to the Hub."""

import argparse

from hf_lowbit.checkpoint.publishing.upload import Destination
from hf_lowbit.config import LowBitConfig
from hf_lowbit_cli.commands import plan
from hf_lowbit_cli.commands.options import config_from, loading_options, print_report
from hf_lowbit_cli.convert.quantizing import push_folder, quantize_to_folder


def _destination(args: argparse.Namespace) -> Destination | None:
    if args.push_to_hub is not None:
        return Destination(args.push_to_hub, args.private or None, None, args.push_revision, args.create_pr)
    if args.private or args.push_revision or args.create_pr:
        raise ValueError("--private, --push-revision and --create-pr need --push-to-hub REPO")
    return None


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        return plan.run(args)
    if any(value is not None for value in (args.hardware, args.context_length, args.batch_size, args.plan_output)):
        raise ValueError("--hardware, --context-length, --batch-size and --output need --dry-run")
    to, config, options = _destination(args), config_from(args), loading_options(args)
    if args.out is None:
        if to is None or args.eval or config != LowBitConfig():
            raise ValueError("name the folder to write: hf-lowbit quantize MODEL OUT")
        print_report(push_folder(args.model, to), args)
        return
    evaluator = None
    if args.eval is not None:
        from hf_lowbit_cli.evaluate.card_figures import evaluator_for  # its imports would slow every command's start

        evaluator = evaluator_for(args.model, args.eval, config, **options)
    settings = {"overwrite": args.overwrite, "max_shard_size": args.max_shard_size, "evaluator": evaluator, "to": to}
    print_report(quantize_to_folder(args.model, args.out, config, **settings, **options), args)
