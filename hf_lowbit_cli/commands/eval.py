"""Compare with the float model: perplexity, KL divergence and agreement on text, or word error rate on speech."""

import argparse
import os
from collections.abc import Callable

from transformers import PreTrainedModel

from hf_lowbit.hf.pretrained import load_model
from hf_lowbit_cli.commands import options
from hf_lowbit_cli.evaluate import quality
from hf_lowbit_cli.evaluate.speech import speech_measurement


def run(args: argparse.Namespace) -> None:
    config, loading, remote = options.config_from(args), options.loading_options(args), args.trust_remote_code
    float_name = quality.float_model_name(args.model, args.float_model, remote)
    measure: Callable[[PreTrainedModel], object]
    if os.path.isdir(args.data):
        decoding = {"batch_size": args.batch_size, "beams": args.beams, "language": args.language}
        measure = speech_measurement(float_name, args.data, loading, **decoding)
    else:
        measure = quality.text_measurement(float_name, args.data, loading, args.windows, args.window_tokens)
    options.print_report(measure(load_model(args.model, config, **loading)), args)
