"""Time decode, prefill and loading beside the float model and llama.cpp, or time single kernels."""

import argparse

import torch

from hf_lowbit_cli import kernel_bench
from hf_lowbit_cli.bench.speed import compare_speed, random_prompt, standard_runtimes
from hf_lowbit_cli.commands import options


def run(args: argparse.Namespace) -> None:
    threads = args.threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    if args.kernels or args.tune:
        kernel_bench.run_kernel_bench(args)
        return
    if args.model is None:
        raise ValueError("name a MODEL, or pass --kernels")
    config, loading = options.config_from(args), options.loading_options(args)
    runtimes = standard_runtimes(args.model, config, args.float_model, args.gguf, **loading)
    prompt = random_prompt(args.model, args.prompt_tokens, args.trust_remote_code)
    options.print_report(compare_speed(runtimes, prompt, args.new_tokens, args.rounds, threads), args)
