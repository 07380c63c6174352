"""Decoding on top of a long text, beside llama.cpp with and without flash attention.

Each reads the text once, and goes back to its end for every round.

python benchmarks/depth.py HuggingFaceTB/SmolLM2-1.7B-Instruct Q4_0.gguf Q4_K_M.gguf
"""

import argparse
import functools
import itertools
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig
from hf_lowbit.compat import CACHE_ARGUMENT
from hf_lowbit.text.tables import table
from hf_lowbit_cli.bench.contenders import LlamaCppContender
from hf_lowbit_cli.bench.generation import timed_generate
from hf_lowbit_cli.bench.speed import SETTLE_SECONDS, random_prompt

GREEDY = {"eos_token_id": [], "pad_token_id": 0, "do_sample": False}


def ours(name: str, prompt: list[int], count: int):
    model, tokens = (
        AutoModelForCausalLM.from_pretrained(name, quantization_config=LowBitConfig()),
        torch.tensor([prompt]),
    )
    cache = model.generate(tokens[:, :-1], max_new_tokens=1, return_dict_in_generate=True, **GREEDY)[CACHE_ARGUMENT]

    def rate() -> float:
        timing = timed_generate(model, tokens, max_new_tokens=count, **GREEDY, **{CACHE_ARGUMENT: cache})[1]
        cache.crop(-count)
        return timing.decode_rate

    return rate


def theirs(path: str, flash_attention: bool, prompt: list[int], count: int):
    peer = LlamaCppContender(path, path, flash_attention)
    peer.import_code()
    peer.load(len(prompt) + count)
    peer.generate(prompt[:-1], 1)
    return lambda: peer.generate(prompt, count, kept=len(prompt) - 1).decode_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("gguf", nargs="+")
    parser.add_argument("--depth", type=int, default=3072)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    makers = {"hf_lowbit": functools.partial(ours, args.model)}
    for path, flash in itertools.product(args.gguf, (False, True)):
        makers[f"llama.cpp {Path(path).stem}{', flash attention' * flash}"] = functools.partial(theirs, path, flash)
    prompt = random_prompt(args.model, args.depth)
    contenders = {label: make(prompt, args.new_tokens) for label, make in makers.items()}
    rates = {label: [] for label in contenders}
    for _, (label, rate) in itertools.product(range(args.rounds), contenders.items()):
        time.sleep(SETTLE_SECONDS)
        rates[label].append(rate())
    rows = [["", "tokens a second", "ours over it"]]
    for label, own in rates.items():
        ratio = statistics.median(map(float.__truediv__, rates["hf_lowbit"], own))
        rows.append([label, f"{statistics.median(own):.1f}", f"{ratio:.2f}x"])
    print(table(rows, figures_from=1))


if __name__ == "__main__":
    main()
