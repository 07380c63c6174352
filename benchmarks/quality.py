"""KL divergence from the float32 model against bytes: hf_lowbit beside llama.cpp and other quantizers.

    python benchmarks/quality.py MODEL --text prose=wiki.txt --results results.json --plot plot.png \
        bits=4 bits=4,calibration=self nf4 hqq4 rtn3 autoround4:other.txt gguf/Q4_K_M.gguf

A method is a list of `LowBitConfig` fields, `nf4`, `hqq` or `rtn` with a width, `autoround` with a width and the text
that it is tuned on, a GGUF file or a packed folder.
Ours and llama.cpp's run end to end on their own kernels. The others' weights are dequantized into a model that computes
in float32, which favours them. A method that `--results` already holds is not run again.
"""

import argparse
import functools
import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from hf_lowbit import LowBitConfig, summary
from hf_lowbit.text.tables import table
from hf_lowbit_cli.evaluate.quality import compare, load_computing_in_float32, read_windows, window_logits

PEER_GROUP = 64
PEER_GROUP_BITS = 32
"""NF4 keeps a float32 maximum for each group, and the others a 16-bit scale and a 16-bit zero point."""

Logits = Callable[[torch.Tensor], Iterable[torch.Tensor]]


def nf4(weight: torch.Tensor, bits: int) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=PEER_GROUP, quant_type="nf4"))


def hqq(weight: torch.Tensor, bits: int) -> torch.Tensor:
    from hqq.core.quantize import Quantizer

    codes, meta = Quantizer.quantize(
        weight, bits, group_size=PEER_GROUP, round_zero=bits == 4, axis=1, bitpack=False, device="cpu"
    )
    return Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})


def rtn(weight: torch.Tensor, bits: int) -> torch.Tensor:
    groups = weight.float().reshape(-1, PEER_GROUP)
    low, high = torch.aminmax(groups, dim=1, keepdim=True)
    step = ((high - low) / (2**bits - 1)).clamp(min=1e-12)
    zero = (-low / step).round()
    return ((((groups / step).round() + zero).clamp(0, 2**bits - 1) - zero) * step).reshape(weight.shape)


def open_peer(name: str, rounded: Callable[[torch.Tensor, int], torch.Tensor], bits: int) -> tuple[Logits, int]:
    """As these methods do by default, it leaves embeddings and the head in 16 bits."""
    model = load_computing_in_float32(name)
    size = 2 * sum(parameter.numel() for parameter in model.parameters())
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings():
            stored = module.parametrizations.weight.original if hasattr(module, "parametrizations") else module.weight
            weight = stored.data.T if isinstance(module, Conv1D) else stored.data
            weight.copy_(rounded(weight.contiguous(), bits))
            size -= round(weight.numel() * (16 - bits - PEER_GROUP_BITS / PEER_GROUP) / 8)
    return functools.partial(window_logits, model), size


def open_auto_round(name: str, bits: int, text: str) -> tuple[Logits, int]:
    """Its default 200 steps for each block, on batches that a CPU can afford, with as many bits a weight as ours."""
    from auto_round import AutoRound

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    size = 2 * sum(parameter.numel() for parameter in model.parameters())
    windows = read_windows(text, tokenizer, 128, 256)
    batches = {"dataset": list(windows.split(1)), "nsamples": len(windows), "seqlen": 256, "batch_size": 2}
    tuner = AutoRound(model, tokenizer, scheme=f"W{bits}A16", group_size=32, iters=200, device_map="cpu", **batches)
    model, layers = tuner.quantize()
    weights = sum(model.get_submodule(layer).weight.numel() for layer in layers if layers[layer]["bits"] == bits)
    return functools.partial(window_logits, model.float()), size - round(weights * (16 - bits - 16 / 32) / 8)


def open_gguf(path: str, window_tokens: int) -> tuple[Logits, int]:
    import gguf
    import llama_cpp

    threads = torch.get_num_threads()
    model = llama_cpp.Llama(
        path, n_ctx=window_tokens, logits_all=True, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def logits(windows: torch.Tensor) -> Iterable[torch.Tensor]:
        for window in windows:
            model.reset()
            model.eval(window.tolist())
            yield torch.tensor(model.scores[: len(window)])

    return logits, sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def open_packed(name: str, **options: Any) -> tuple[Logits, int]:
    model = AutoModelForCausalLM.from_pretrained(name, **options)
    return functools.partial(window_logits, model), summary(model).bytes


def open_ours(name: str, method: str) -> tuple[Logits, int]:
    pairs = (pair.split("=", 1) for pair in method.split(","))
    fields = {
        key: json.loads(value) if re.fullmatch(r"-?\d+|true|false|null", value) else value for key, value in pairs
    }
    return open_packed(name, quantization_config=LowBitConfig(**fields))


def open_method(name: str, method: str, window_tokens: int) -> tuple[Logits, int]:
    """A function that gives the method's logits, and the bytes of its tensors."""
    if method.endswith(".gguf"):
        return open_gguf(method, window_tokens)
    if tuned := re.fullmatch(r"autoround(\d):(.+)", method):
        return open_auto_round(name, int(tuned[1]), tuned[2])
    if Path(method).is_dir():
        return open_packed(method)
    if peer := re.fullmatch(r"(nf(?=4)|hqq|rtn)(\d)", method):
        return open_peer(name, {"nf": nf4, "hqq": hqq, "rtn": rtn}[peer[1]], int(peer[2]))
    if "=" not in method:
        raise SystemExit(f"{method!r} is no method: see --help")
    return open_ours(name, method)


def float_logits(name: str, windows: torch.Tensor, cache: Path) -> list[torch.Tensor]:
    file = cache / f"{hashlib.sha256(repr((name, windows.tolist())).encode()).hexdigest()[:16]}.pt"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(list(window_logits(load_computing_in_float32(name), windows)), file)
    return torch.load(file, mmap=True)


def family(method: str) -> str:
    if "=" in method:
        kinds = [("portable", "portable"), ("calibration", "calibrated"), ("max_size", "max_size")]
        return ", ".join(["hf_lowbit", *(label for field, label in kinds if field in method)])
    names = {"nf4": "bitsandbytes NF4", "hqq": "HQQ", "rtn": "round to nearest", "aut": "AutoRound"}
    return names.get(method[:3], "llama.cpp")


def by_window(rows: list[dict[str, Any]]) -> torch.Tensor:
    return torch.tensor([error for row in rows for error in row["kl"]])


def standard_error(values: torch.Tensor) -> torch.Tensor:
    return values.std() / len(values) ** 0.5


def report(methods: dict[str, list[dict[str, Any]]], peers: list[str]) -> str:
    """Means over windows, each with two standard errors. A ratio pairs the windows, so it is surer than its parts."""
    lines = [["", "MiB", "by text", "all", *(f"over {peer}" for peer in peers)]]
    for method, rows in methods.items():
        errors = by_window(rows)
        texts = " ".join(f"{row['text']} {by_window([row]).mean():.4f}" for row in rows)
        line = [
            method,
            f"{rows[0]['bytes'] / 2**20:.0f}",
            texts,
            f"{errors.mean():.4f} ± {2 * standard_error(errors):.4f}",
        ]
        for theirs in (by_window(methods[peer]) for peer in peers):
            ratio = errors.mean() / theirs.mean()
            line.append(f"{ratio:.2f} ± {2 * standard_error(errors - ratio * theirs) / theirs.mean():.2f}")
        lines.append(line)
    return table(lines, figures_from=1)


def plot(methods: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    rows = [own[0] | {"kl": by_window(own).mean().item()} for name, own in methods.items() if "portable" not in name]
    for label in sorted({family(row["method"]) for row in rows}, key=lambda label: ("hf_lowbit" not in label, label)):
        points = sorted(
            (row["bytes"] / 2**20, row["kl"], row["method"]) for row in rows if family(row["method"]) == label
        )
        style = "o-" if "hf_lowbit" in label else "s--"
        axes.plot([point[0] for point in points], [point[1] for point in points], style, label=label, markersize=5)
        for size, divergence, method in points:
            if method.endswith(".gguf"):
                axes.annotate(Path(method).stem, (size, divergence), (4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="size of the whole model (MiB)", ylabel="KL divergence from float32", yscale="log")
    axes.set_title(rows[0]["model"])
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--text", action="append", default=[], metavar="LABEL=FILE", help="may be given several times")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--results", type=Path, help="a JSON Lines file to read and add to")
    parser.add_argument("--plot", type=Path, help="an image of this model's results")
    parser.add_argument("--over", action="append", default=[], metavar="METHOD", help="give ratios to this one")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the float model's logits between runs")
    args = parser.parse_intermixed_args()
    if (args.methods and not args.text) or not all("=" in text for text in args.text):
        parser.error("give the text to measure on as --text LABEL=FILE")

    lines = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    setting = {"model": args.model, "windows": args.windows, "window_tokens": args.window_tokens}
    rows = [row for row in map(json.loads, lines) if setting.items() <= row.items()]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    files = dict(text.split("=", 1) for text in args.text)
    texts = {label: read_windows(file, tokenizer, args.windows, args.window_tokens) for label, file in files.items()}
    with tempfile.TemporaryDirectory() as scratch:
        for method in args.methods:
            shown = Path(method).name if Path(method).exists() else method.partition(":")[0]
            todo = [label for label in texts if not any((row["method"], row["text"]) == (shown, label) for row in rows)]
            if not todo:
                continue
            expected = {label: float_logits(args.model, texts[label], args.cache or Path(scratch)) for label in todo}
            logits, size = open_method(args.model, method, args.window_tokens)
            for label in todo:
                windows = zip(logits(texts[label]), expected[label], texts[label], strict=True)
                errors = [compare([ours], [theirs], window[None]).kl_divergence for ours, theirs, window in windows]
                rows.append(setting | {"text": label, "method": shown, "bytes": size, "kl": errors})
                if args.results:
                    with args.results.open("a") as results:
                        print(json.dumps(rows[-1]), file=results)
            del logits
    methods: dict[str, list[dict[str, Any]]] = {}
    for row in sorted(rows, key=lambda row: row["text"]):
        methods.setdefault(row["method"], []).append(row)
    print(report(methods, args.over))
    if args.plot:
        plot(methods, args.plot)


if __name__ == "__main__":
    main()
