"""Peak memory while a mixture of experts is quantized as it loads, and its speed beside bfloat16. Linux only.

The model is two layers of Qwen3-30B-A3B's shape with random weights, written to a temporary folder (2.3 GiB).
"""

import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from hf_lowbit import LowBitConfig

CONFIG = Qwen3MoeConfig(num_hidden_layers=2, vocab_size=1024, head_dim=128, dtype=torch.bfloat16)
MIB = 2**20


def write_model(folder):
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(CONFIG).state_dict().items()}
    inner, outer = CONFIG.moe_intermediate_size, CONFIG.hidden_size
    for stack in [name for name in shapes if ".experts." in name]:
        prefix, _, kind = stack.rpartition(".")
        parts = {"down": (outer, inner)} if kind == "down_proj" else dict.fromkeys(("gate", "up"), (inner, outer))
        for expert in range(shapes.pop(stack)[0]):
            shapes |= {f"{prefix}.{expert}.{part}_proj.weight": shape for part, shape in parts.items()}
    tensors = {name: torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02) for name, shape in shapes.items()}
    save_file(tensors, Path(folder, "model.safetensors"))
    CONFIG.save_pretrained(folder)


def anonymous_bytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def load_watching_memory(folder):
    samples, done = [anonymous_bytes()], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=LowBitConfig(4))
    done.set()
    return model, max(samples) - samples[0]


@torch.no_grad()
def compare_speed(models, tokens, repeats):
    seconds = [0.0] * len(models)
    for repeat in range(repeats + 1):
        ids = torch.randint(CONFIG.vocab_size, (1, tokens))
        for index, model in enumerate(models):
            start = time.perf_counter()
            model(ids)
            seconds[index] += (time.perf_counter() - start) * (repeat > 0)
    print(f"{tokens} tokens at a time: {seconds[1] / seconds[0]:.2f}x bfloat16")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, whose freed memory this one cannot reuse.
        writer = multiprocessing.get_context("fork").Process(target=write_model, args=(folder,))
        writer.start()
        writer.join()
        packed, peak = load_watching_memory(folder)
        print(f"packed {packed.get_memory_footprint() / MIB:.0f} MiB, peak anonymous memory {peak / MIB:.0f} MiB")
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        print(f"bfloat16 {stock.get_memory_footprint() / MIB:.0f} MiB")
        compare_speed([packed, stock], 1, 50)
        compare_speed([packed, stock], 256, 3)
