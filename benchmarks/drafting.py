"""Tokens a second with and without drafting, beside llama.cpp with and without its prompt lookup.

python benchmarks/drafting.py HuggingFaceTB/SmolLM2-1.7B-Instruct Q4_0.gguf
"""

import argparse
import functools
import itertools
import statistics
import time

import llama_cpp
import torch
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig, speculate
from hf_lowbit.text.tables import table
from hf_lowbit_cli.bench.generation import prompt_tokens, timed_generate
from hf_lowbit_cli.bench.speed import SETTLE_SECONDS

PROOFREADING = """Correct the spelling in this text, and answer with the corrected text alone.

The harbour at the north end of the island was built long before the road, and for many years it was the only way to \
recieve goods from the mainland. Boats came twice a week when the wether allowed it, carrying flour, coal, letters and \
now and then a visitor. The keeper of the light wrote down each arrival in a book that is still kept in the village \
hall, and anyone who is curious may read it there. It shows that the winter of the great storm brought no boat for \
nine weeks, and that nobody on the island thought this worth a complaint."""
CODE = """Rename the variable `total` to `amount` in this code, add type hints, and answer with the code alone.

def invoice(items, tax_rate, discount):
    total = 0
    for item in items:
        if item["quantity"] < 0:
            raise ValueError("a quantity cannot be negative")
        total += item["price"] * item["quantity"]
    if discount is not None:
        total -= min(discount, total)
    tax = round(total * tax_rate, 2)
    return {"net": total, "tax": tax, "gross": total + tax}"""
TASKS = {"proofreading": PROOFREADING, "editing code": CODE, "a story": "Write a story about a clockmaker's cat."}


def our_rate(model, tokens: torch.Tensor, count: int, **options) -> float:
    return timed_generate(model, tokens, max_new_tokens=count, do_sample=False, **options)[1].decode_rate


def their_rate(peer: llama_cpp.Llama, tokens: torch.Tensor, count: int) -> float:
    """It keeps the prompt from the round before, which saves time and is not part of the rate."""
    stream = itertools.islice(peer.generate(tokens[0].tolist(), temp=0.0), count)
    times = [time.perf_counter() for _ in itertools.takewhile(peer.token_eos().__ne__, stream)]
    return (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("gguf", help="the file that llama.cpp decodes fastest")
    parser.add_argument("--flash-attention", action="store_true", help="if that is faster for llama.cpp here")
    parser.add_argument("--lookup-tokens", type=int, default=8, help="the length of llama.cpp's drafts")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    tokenizer, threads = AutoTokenizer.from_pretrained(args.model), torch.get_num_threads()
    model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=LowBitConfig(bits=4))
    options = dict(n_ctx=512, n_threads=threads, n_threads_batch=threads, flash_attn=args.flash_attention)
    peer = functools.partial(llama_cpp.Llama, args.gguf, verbose=False, **options)
    lookup = LlamaPromptLookupDecoding(num_pred_tokens=args.lookup_tokens)
    contenders = {
        "llama.cpp": functools.partial(their_rate, peer()),
        "llama.cpp, drafted": functools.partial(their_rate, peer(draft_model=lookup)),
        "hf_lowbit": functools.partial(our_rate, model),
        "hf_lowbit, drafted": functools.partial(our_rate, model, custom_generate=speculate),
    }
    rows = [["", *contenders]]
    for task, prompt in TASKS.items():
        tokens, rates = prompt_tokens(tokenizer, prompt), {name: [] for name in contenders}
        for _, (name, rate) in itertools.product(range(args.rounds), contenders.items()):
            time.sleep(SETTLE_SECONDS)
            rates[name].append(rate(tokens, args.new_tokens))
        ratios = {
            name: statistics.median(map(float.__truediv__, own, rates["llama.cpp"])) for name, own in rates.items()
        }
        rows.append([task, *(f"{statistics.median(rates[name]):.1f} ({ratios[name]:.2f}x)" for name in rates)])
    print(table(rows, figures_from=1))


if __name__ == "__main__":
    main()
