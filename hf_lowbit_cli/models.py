"""Tells a model's name from a file's, before the name can be sent to the Hub."""

import argparse
from pathlib import Path

FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".json", ".yaml", ".yml", ".txt")


def check_model_names(args: argparse.Namespace) -> None:
    only_plans = args.command == "plan" or getattr(args, "dry_run", False)
    for name in filter(None, (getattr(args, field, None) for field in ("model", "float_model", "packed"))):
        path = Path(name)
        suffix = path.suffix.lower()
        if path.is_file() and suffix != ".gguf" and not (only_plans and suffix == ".json"):
            raise ValueError(f"{name} is a file; name the model's folder, such as {path.absolute().parent}")
        if not path.exists() and suffix in FILE_SUFFIXES and path.parent.is_dir():
            raise ValueError(f"there is no folder or file {name}")
