"""Time and peak anonymous memory of loading and generating, by model and prompt length.

python benchmarks/scaling.py HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from transformers.utils import logging

from hf_lowbit import LowBitConfig
from hf_lowbit.text.sizes import format_size
from hf_lowbit_cli.bench.contenders import TransformersContender
from hf_lowbit_cli.bench.memory import PeakMemory
from hf_lowbit_cli.bench.speed import random_prompt

PROMPT_TOKENS = (256, 2560)
NEW_TOKENS = 64
ROUNDS = 3


def measure(name: str, length: int) -> str:
    """Runs in a new process. Memory is sampled in a round of its own, since the sampler would slow the others."""
    logging.disable_progress_bar()
    ours, prompt = TransformersContender("hf_lowbit", name, LowBitConfig(), {}), random_prompt(name, length)
    ours.import_code()
    with PeakMemory() as memory:
        start = time.perf_counter()
        ours.load(length + NEW_TOKENS)
        loading = time.perf_counter() - start
        ours.generate(prompt, NEW_TOKENS)
    timings = [ours.generate(prompt, NEW_TOKENS) for _ in range(ROUNDS)]
    prefill = statistics.median(length / timing.prefill_rate for timing in timings)
    decode = statistics.median(timing.decode_rate for timing in timings)
    return (
        f"{name}, {length} tokens: load {loading:.1f} s, first token {prefill:.2f} s, {decode:.1f} tokens a second, "
        f"peak {format_size(memory.bytes)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    names = parser.parse_args().models
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            for length in PROMPT_TOKENS:
                print(pool.submit(measure, name, length).result(), flush=True)


if __name__ == "__main__":
    main()
