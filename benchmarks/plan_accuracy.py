"""Sets what `plan` predicts beside what loading and decoding then take, each model in a new process."""

import argparse
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from huggingface_hub import snapshot_download

from hf_lowbit import LowBitConfig, plan
from hf_lowbit.hf.pretrained import load_model
from hf_lowbit.planning.recipe.architectures import model_class
from hf_lowbit.planning.workload import cache_bytes
from hf_lowbit.text.sizes import format_size
from hf_lowbit_cli.bench.memory import PeakMemory

MODELS = (
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)
CONTEXT, PROMPT, NEW_TOKENS = 256, 8, 48
FORMATS = {
    "weights, bytes": "{:,}".format,
    "KV cache, bytes": "{:,}".format,
    "peak while loading": format_size,
    "seconds to quantize": "{:.1f}".format,
    "tokens a second": "{:.1f}".format,
}


def decode_rate(model, prompt):
    def seconds(count):
        start = time.perf_counter()
        model.generate(input_ids=prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return time.perf_counter() - start

    seconds(2)
    return NEW_TOKENS / (seconds(NEW_TOKENS + 1) - seconds(1))


def measure(folder, config):
    transformers.logging.disable_progress_bar()
    model_class(transformers.AutoConfig.from_pretrained(folder))  # imports the model's code
    with PeakMemory() as memory:
        start = time.perf_counter()
        model = load_model(folder, config)
        seconds = time.perf_counter() - start
    tokens = torch.randint(100, 1000, (1, CONTEXT), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        cache = cache_bytes(model(input_ids=tokens, use_cache=True).cache)
    weights = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
    return weights, cache, memory.bytes, seconds, decode_rate(model, tokens[:, :PROMPT])


def predict(folder, config):
    found = plan(folder, config, context_length=CONTEXT)
    times = found.requested.estimated_quantize_seconds, found.requested.estimated_tokens_per_second
    return found.weight_bytes, found.kv_cache_bytes, found.peak_load_bytes, *times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="HUB_ID")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--calibration")
    args = parser.parse_args()
    config = LowBitConfig(args.bits, calibration=args.calibration, backend="cpu")
    print("| Model | | Predicted | Measured | Ratio |\n|---|---|--:|--:|--:|")
    for name in args.models:
        folder = snapshot_download(name, allow_patterns=["*.safetensors", "*config.json", "*.index.json"])
        predicted = predict(folder, config)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            measured = worker.submit(measure, folder, config).result()
        labels = itertools.chain([name.rpartition("/")[2]], itertools.repeat(""))
        for label, (what, show), ours, real in zip(labels, FORMATS.items(), predicted, measured, strict=False):
            print(f"| {label} | {what} | {show(ours)} | {show(real)} | {ours / real:.2f} |", flush=True)


if __name__ == "__main__":
    main()
