"""Compare with the float model: perplexity, KL divergence and agreement on text, or word error rate on speech."""

import argparse
import os

import torch
from transformers import AutoProcessor

from hf_lowbit.hf.pretrained import load_model
from hf_lowbit_cli.commands import options
from hf_lowbit_cli.evaluate import quality
from hf_lowbit_cli.evaluate.references import read_references
from hf_lowbit_cli.evaluate.speech import measure_speech


def run(args: argparse.Namespace) -> None:
    config, loading, remote = options.config_from(args), options.loading_options(args), args.trust_remote_code
    float_name = quality.float_model_name(args.model, args.float_model, remote)
    report: object
    if os.path.isdir(args.data):
        read_references(args.data)  # a mistake in them should cost no loading
        processor = AutoProcessor.from_pretrained(float_name, trust_remote_code=remote)
        models = load_model(args.model, config, **loading), load_model(float_name, None, **loading, dtype=torch.float32)
        decoding = {"batch_size": args.batch_size, "beams": args.beams, "language": args.language}
        report = measure_speech(*models, processor, args.data, **decoding)
    else:
        windows = quality.windows_for(float_name, args.data, args.windows, args.window_tokens, remote)
        models = load_model(args.model, config, **loading), quality.load_computing_in_float32(float_name, **loading)
        report = quality.measure_quality(*models, windows)
    options.print_report(report, args)
