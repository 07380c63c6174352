"""A GGUF file opened with `hf_lowbit.load`, beside llama.cpp on the same file.

python benchmarks/gguf_files.py Q4_0.gguf Q4_K_M.gguf --text text.txt    KL divergence from llama.cpp, size and memory
python benchmarks/gguf_files.py Q4_0.gguf Q4_K_M.gguf                    speed
"""

import argparse
import os
from collections.abc import Iterator

import llama_cpp
import torch
from transformers import AutoModelForCausalLM

import hf_lowbit
from hf_lowbit_cli.bench.contenders import LlamaCppContender, TransformersContender
from hf_lowbit_cli.bench.memory import PeakMemory
from hf_lowbit_cli.bench.speed import race, random_prompt
from hf_lowbit_cli.evaluate.quality import compare, read_windows, window_logits

MIB = 1 << 20


def llama_cpp_logits(path: str, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    threads = torch.get_num_threads()
    options = {"n_threads": threads, "n_threads_batch": threads, "logits_all": True, "verbose": False}
    model = llama_cpp.Llama(path, n_ctx=windows.shape[1], **options)
    for window in windows:
        model.reset()
        model.eval(window.tolist())
        yield torch.tensor(model.scores[: len(window)])


def fidelity(path: str, args: argparse.Namespace) -> str:
    with PeakMemory() as memory:
        model = hf_lowbit.load(path, compute_dtype=args.compute_dtype)
    size, windows = (
        hf_lowbit.summary(model).bytes,
        read_windows(args.text, hf_lowbit.load_tokenizer(path), args.windows),
    )
    ours, theirs = list(window_logits(model, windows)), list(llama_cpp_logits(path, windows))
    folder, name = os.path.split(os.path.abspath(path))
    unpacked = AutoModelForCausalLM.from_pretrained(folder, gguf_file=name, dtype=torch.float32)
    exact = list(window_logits(unpacked, windows))
    quality = compare(ours, theirs, windows)
    our_error, their_error = (compare(logits, exact, windows).kl_divergence for logits in (ours, theirs))
    return (
        f"KL from llama.cpp {quality.kl_divergence:.4f} on {windows.numel()} tokens; from the file's weights in "
        f"float32 {our_error:.4f}, and {their_error:.4f} there; perplexity {quality.perplexity:.3f}, and "
        f"{quality.float_perplexity:.3f} there; {size / MIB:.0f} MiB, {size / os.path.getsize(path):.3f}x the file; "
        f"loading peaks at {(memory.bytes - size) / MIB:+.0f} MiB"
    )


def speed(path: str, args: argparse.Namespace) -> str:
    config = hf_lowbit.LowBitConfig(compute_dtype=args.compute_dtype)
    contenders = [
        TransformersContender("hf_lowbit", path, config, {"at_own_width": True}),
        LlamaCppContender("llama.cpp", path),
        LlamaCppContender("llama.cpp, flash attention", path, True),
    ]
    prompt = random_prompt(path, args.prompt_tokens)
    return str(race(contenders, prompt, args.new_tokens, args.rounds, torch.get_num_threads()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--text")
    parser.add_argument("--windows", type=int, default=2, help="of 512 tokens")
    parser.add_argument("--compute-dtype", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for path in args.files:
        print(f"{path}\n{(fidelity if args.text else speed)(path, args)}", flush=True)


if __name__ == "__main__":
    main()
