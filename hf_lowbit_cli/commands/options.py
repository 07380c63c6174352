"""Turns the arguments that several commands share into what the library takes."""

import argparse
import dataclasses
import json
import os
import sys
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_lowbit.config import RUN_FIELDS, WEIGHT_FIELDS, LowBitConfig
from hf_lowbit.engine.speculative.custom_generate import speculate
from hf_lowbit.hf import pretrained
from hf_lowbit.planning.machine.hardware import gpu_count
from hf_lowbit.planning.plan_file import read_plan


def config_from(args: argparse.Namespace) -> LowBitConfig:
    fields = {field: value for field, value in vars(args).items() if field in WEIGHT_FIELDS + RUN_FIELDS}
    if "plan" not in args:
        return LowBitConfig(**fields)
    saved = read_plan(args.plan)
    if saved.model and args.model and os.path.normpath(saved.model) != os.path.normpath(args.model):
        print(f"hf-lowbit: warning: the plan {args.plan} was made for {saved.model}", file=sys.stderr)
    # The plan's size would override a width that is asked for beside it.
    return saved.config.replace(**({"max_size": None} if "bits" in fields else {}) | fields)


def leaves_width_open(args: argparse.Namespace) -> bool:
    """Another tool's checkpoint then keeps its own."""
    return not {"bits", "max_size", "plan"} & vars(args).keys()


def loading_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `load_model`, beside the config."""
    device = args.device
    if device is None and "plan" in args:
        saved = read_plan(args.plan)
        # A command is one process, so it spreads by a device map what a plan would split across ranks.
        if saved.parallelism == "offload":
            device = "auto"
        elif gpu_count() and getattr(args, "backend", saved.config.backend) != "cpu":
            device = "cuda" if saved.parallelism in ("none", "data") else "auto"
    options = {"trust_remote_code": args.trust_remote_code, "at_own_width": leaves_width_open(args)}
    return options | ({"device_map": device} if device else {})


def load_tokenizer(args: argparse.Namespace) -> PreTrainedTokenizerBase:
    config = pretrained.load_config(args.model, args.trust_remote_code)  # first, for its clearer errors
    tokenizer = pretrained.load_tokenizer(args.model, trust_remote_code=args.trust_remote_code)
    if not tokenizer.chat_template and hasattr(config, "vision_config"):
        tokenizer.chat_template = ProcessorMixin.get_processor_dict(tokenizer.name_or_path)[0].get("chat_template")
    return tokenizer


def decoding_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `generate`."""
    if not args.temperature >= 0:
        raise ValueError(f"the temperature must be 0 or more, not {args.temperature}")
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    one_answer = {"max_new_tokens": args.max_new_tokens, "num_beams": 1, "num_return_sequences": 1}
    return one_answer | sampling | ({"custom_generate": speculate} if args.draft else {})


def print_report(report: Any, args: argparse.Namespace) -> None:
    """Prints a dataclass that has a readable `str`. Its JSON is its fields, unless it has a `to_dict`."""
    to_dict = getattr(type(report), "to_dict", dataclasses.asdict)
    print(json.dumps(to_dict(report), indent=2) if args.json else report)
