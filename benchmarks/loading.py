"""Time and peak anonymous memory to quantize while loading, beside bitsandbytes NF4, and to open a checkpoint.

python benchmarks/loading.py HuggingFaceTB/SmolLM2-1.7B-Instruct [--max-size BYTES]
"""

import argparse
import importlib
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.utils import logging

from hf_lowbit import LowBitConfig
from hf_lowbit.planning.recipe.architectures import model_class
from hf_lowbit.text.sizes import format_size
from hf_lowbit_cli.bench.memory import PeakMemory


def load(folder: str, options: dict[str, object], save_to: str | None) -> tuple[float, float, int, int]:
    """Seconds to load and to the first logits, peak bytes, and the model's bytes. Runs in a new process."""
    logging.disable_progress_bar()
    if isinstance(options.get("quantization_config"), BitsAndBytesConfig):
        importlib.import_module("bitsandbytes")  # so that its import is not timed
    model_class(AutoConfig.from_pretrained(folder))
    for file in Path(folder).glob("*.safetensors"):  # into the page cache, so that the disk is not what is timed
        with file.open("rb") as opened:
            while opened.read(1 << 20):
                pass
    with PeakMemory() as memory:
        start = time.perf_counter()
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        loaded = time.perf_counter() - start
    with torch.no_grad():
        model(torch.tensor([[1]]))
    answered = time.perf_counter() - start
    if save_to:
        model.save_pretrained(save_to)
    return loaded, answered, memory.bytes, model.get_memory_footprint()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-size", type=int, help="only compare a mix of codes with the grid alone, at this size")
    args = parser.parse_args()
    source = args.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as packed, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        ways = {
            "quantize with hf_lowbit": (source, {"quantization_config": LowBitConfig()}, packed),
            "quantize with bitsandbytes": (source, {"quantization_config": nf4, "device_map": "cpu"}, None),
            "open the packed checkpoint": (packed, {}, None),
            "open the float checkpoint": (source, {}, None),
        }
        if args.max_size:
            configs = {code: LowBitConfig(max_size=args.max_size, codebook=code) for code in ("auto", "grid")}
            ways = {f"codebook={code}": (source, {"quantization_config": configs[code]}, None) for code in configs}
        rounds = [[pool.submit(load, *way).result() for way in ways.values()] for _ in range(args.rounds)]
    for name, taken in zip(ways, zip(*rounds, strict=True), strict=True):
        loaded, answered, peak, size = map(statistics.median, zip(*taken, strict=True))
        print(
            f"{name}: {loaded:.2f} s, first logits at {answered:.2f} s, peak {format_size(peak)}, {format_size(size)}"
        )


if __name__ == "__main__":
    main()
