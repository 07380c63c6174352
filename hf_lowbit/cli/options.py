"""Arguments that several commands share."""

import argparse
import json
import os
import re
import sys
from typing import Any

from hf_lowbit.backends import BACKEND_NAMES
from hf_lowbit.config import COMPUTE_DTYPES, RUN_FIELDS, WEIGHT_FIELDS, LowBitConfig
from hf_lowbit.machine.hardware import gpu_count
from hf_lowbit.planning.plan_file import read_plan


def number_or_word(text: str) -> int | str | None:
    try:
        return int(text)
    except ValueError:
        return None if text.lower() == "none" else text.lower()


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def device_name(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda, cuda:N or auto, not {text!r}")
    return text.lower()


def add_model_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    """MODEL, and a flag for each field of `LowBitConfig`."""
    parser.add_argument("model", metavar="MODEL", nargs="?" if optional else None, help="a Hub id or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    parser.add_argument(
        "--device",
        type=device_name,
        help="cpu, cuda, cuda:N, or auto to spread and offload (default: any GPUs, else cpu)",
    )
    group = parser.add_argument_group("quantization", argument_default=argparse.SUPPRESS)
    group.add_argument("--plan", metavar="FILE", help="take the settings of a saved plan; other flags win over it")
    group.add_argument("--bits", type=number_or_word, help="2 to 8, or auto (default: 4)")
    group.add_argument("--group-size", type=number_or_word, help="32, 64, 128, 256, or -1 for a whole row")
    group.add_argument("--embedding-bits", type=number_or_word, help="2 to 8, auto, or none for float")
    group.add_argument(
        "--skip", dest="modules_to_not_convert", action="append", metavar="NAME", help="keep these layers in float"
    )
    group.add_argument("--overrides", type=json.loads, metavar="JSON", help='such as {"*.down_proj": {"bits": 6}}')
    group.add_argument("--max-size", help="mix widths to fit a size such as 700MB")
    group.add_argument("--calibration", metavar="self|FILE", help="calibrate on the model's own text, or on a file")
    group.add_argument("--portable", action="store_true", help="plain integers that can be exported")
    group.add_argument("--compute-dtype", choices=["auto", *COMPUTE_DTYPES])
    group.add_argument("--backend", choices=["auto", *BACKEND_NAMES])
    group.add_argument("--int8-activations", action=argparse.BooleanOptionalAction, help="on a CPU (default: on)")


def config_from(args: argparse.Namespace) -> LowBitConfig:
    fields = {field: value for field, value in vars(args).items() if field in WEIGHT_FIELDS + RUN_FIELDS}
    if "plan" not in args:
        return LowBitConfig(**fields)
    saved = read_plan(args.plan)
    if saved.model and args.model and os.path.normpath(saved.model) != os.path.normpath(args.model):
        print(f"hf-lowbit: warning: the plan {args.plan} was made for {saved.model}", file=sys.stderr)
    # The plan's size would override a width that is asked for beside it.
    return saved.config.replace(**({"max_size": None} if "bits" in fields else {}) | fields)


def loading_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `hf.pretrained.load_model`, beside the config."""
    device = args.device
    if device is None and "plan" in args:
        saved = read_plan(args.plan)
        # A command is one process, so it spreads by a device map what a plan would split across ranks.
        if saved.parallelism == "offload":
            device = "auto"
        elif gpu_count() and getattr(args, "backend", saved.config.backend) != "cpu":
            device = "cuda" if saved.parallelism in ("none", "data") else "auto"
    return {"trust_remote_code": args.trust_remote_code} | ({"device_map": device} if device else {})


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_report(report: Any, args: argparse.Namespace) -> None:
    """Prints anything that has `to_dict` and a readable `str`."""
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
