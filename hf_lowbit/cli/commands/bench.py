"""Time decode, prefill and loading beside the float model and llama.cpp, or time single kernels."""

import argparse

import torch

from hf_lowbit.bench.speed import race, random_prompt, standard_contenders
from hf_lowbit.cli import kernel_bench, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, optional=True)
    count = options.positive_integer
    parser.add_argument("--float-model", metavar="MODEL|none", help="what to compare with (default: the source model)")
    parser.add_argument("--gguf", action="append", default=[], metavar="FILE", help="also time llama.cpp on this file")
    parser.add_argument("--prompt-tokens", type=count, default=256, help="(default: 256)")
    parser.add_argument("--new-tokens", type=count, default=64, help="(default: 64)")
    parser.add_argument("--rounds", type=count, default=5, help="(default: 5)")
    parser.add_argument("--threads", type=count, default=torch.get_num_threads(), help="(default: torch's)")
    kernel_bench.add_kernel_arguments(parser)
    options.add_json_argument(parser)


def run(args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)
    if args.kernels or args.tune:
        kernel_bench.run_kernel_bench(args)
        return
    if args.model is None:
        raise ValueError("name a MODEL, or pass --kernels")
    config, loading = options.config_from(args), options.loading_options(args)
    contenders = standard_contenders(args.model, config, args.float_model, args.gguf, **loading)
    prompt = random_prompt(args.model, args.prompt_tokens, args.trust_remote_code)
    options.print_report(race(contenders, prompt, args.new_tokens, args.rounds, args.threads), args)
