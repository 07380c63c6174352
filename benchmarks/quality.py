"""KL divergence from the float model: by method, KV cache width and vision tower width, and of GGUF files."""

import functools
import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import common
import torch
from torch import nn
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, DynamicCache
from transformers.pytorch_utils import Conv1D

import hf_lowbit
from hf_lowbit import LowBitConfig, engine, quantize, summary
from hf_lowbit.compat import CACHE_ARGUMENT
from hf_lowbit.text.tables import table
from hf_lowbit_cli.bench.memory import PeakMemory
from hf_lowbit_cli.evaluate.quality import compare, load_computing_in_float32, read_windows, window_logits

PEER_GROUP = 64
PEER_GROUP_BITS = 32
"""NF4 keeps a float32 maximum for each group, and the others a 16-bit scale and a 16-bit zero point."""

REPEATED = {"action": "append", "nargs": None, "help": "may be given several times"}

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


@torch.enable_grad()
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
    from gguf import GGUFReader

    model = common.llama_cpp(path, window_tokens, logits_all=True)

    def logits(windows: torch.Tensor) -> Iterable[torch.Tensor]:
        for window in windows:
            model.reset()
            model.eval(window.tolist())
            yield torch.tensor(model.scores[: len(window)])

    return logits, sum(int(tensor.n_bytes) for tensor in GGUFReader(path).tensors)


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


def draw(methods: dict[str, list[dict[str, Any]]], path: Path) -> None:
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


def methods(
    model: str,
    methods: Sequence[str] = (),
    *,
    text: Annotated[Sequence[str], REPEATED | {"metavar": "LABEL=FILE"}] = (),
    windows: int = 4,
    window_tokens: int = 512,
    results: Annotated[Path | None, {"help": "a JSON Lines file to read and add to"}] = None,
    plot: Annotated[Path | None, {"help": "an image of this model's results"}] = None,
    over: Annotated[Sequence[str], REPEATED | {"help": "give ratios to this method"}] = (),
    cache: Annotated[Path | None, {"help": "a folder that keeps the float model's logits between runs"}] = None,
) -> None:
    """KL divergence against bytes: hf_lowbit beside llama.cpp and other quantizers.

    A method is a list of `LowBitConfig` fields (bits=4,calibration=self), `nf4`, `hqq` or `rtn` with a width (hqq4),
    `autoround` with a width and the text that it is tuned on (autoround4:other.txt), a GGUF file or a packed folder.
    Ours and llama.cpp's run end to end on their own kernels. The others' weights are dequantized into a model that
    computes in float32, which favours them. A method that --results already holds is not run again.
    """
    if (methods and not text) or not all("=" in pair for pair in text):
        raise SystemExit("give the text to measure on as --text LABEL=FILE")

    lines = results.read_text().splitlines() if results and results.exists() else []
    setting = {"model": model, "windows": windows, "window_tokens": window_tokens}
    rows = [row for row in map(json.loads, lines) if setting.items() <= row.items()]
    tokenizer = AutoTokenizer.from_pretrained(model)
    files = dict(pair.split("=", 1) for pair in text)
    texts = {label: read_windows(file, tokenizer, windows, window_tokens) for label, file in files.items()}
    with tempfile.TemporaryDirectory() as scratch:
        for method in methods:
            shown = Path(method).name if Path(method).exists() else method.partition(":")[0]
            todo = [label for label in texts if not any((row["method"], row["text"]) == (shown, label) for row in rows)]
            if not todo:
                continue
            expected = {label: float_logits(model, texts[label], cache or Path(scratch)) for label in todo}
            logits, size = open_method(model, method, window_tokens)
            for label in todo:
                triples = zip(logits(texts[label]), expected[label], texts[label], strict=True)
                errors = [compare([ours], [theirs], window[None]).kl_divergence for ours, theirs, window in triples]
                rows.append(setting | {"text": label, "method": shown, "bytes": size, "kl": errors})
                if results:
                    with results.open("a") as file:
                        print(json.dumps(rows[-1]), file=file)
            del logits
    by_method: dict[str, list[dict[str, Any]]] = {}
    for row in sorted(rows, key=lambda row: row["text"]):
        by_method.setdefault(row["method"], []).append(row)
    print(report(by_method, over))
    if plot:
        draw(by_method, plot)


def kv_cache(model: str, text: Path, *, tokens: int = 4096, scored: int = 1024) -> None:
    """With and without KV cache quantization, on the last --scored tokens of one long text read through the cache."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    inputs = tokenizer(text.read_text("utf-8"), return_tensors="pt", truncation=True, max_length=tokens)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def predictions() -> torch.Tensor:
        given = {CACHE_ARGUMENT: DynamicCache(config=loaded.config), "logits_to_keep": scored}
        return loaded(inputs.input_ids, **given).logits[0].float().log_softmax(-1)

    expected = predictions()
    quantize(loaded, LowBitConfig())
    errors = []
    for kv_bits in (None, "auto"):
        engine.add_acceleration(loaded, LowBitConfig(kv_bits=kv_bits))
        errors.append(kl_div(predictions(), expected, reduction="none", log_target=True).sum(-1))
        print(f"kv_bits={kv_bits}: {errors[-1].mean():.4f}")
    added = errors[1] - errors[0]
    print(f"added: {added.mean():.4f}, with a standard error of {added.std() / len(added) ** 0.5:.4f}")


QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]


def images(
    model: str,
    images: Sequence[str],
    *,
    parts: Sequence[str],
    bits: int = 4,
    widths: Sequence[int] = (4, 5, 6, 8),
    new_tokens: int = 48,
) -> None:
    """A vision-language model's answers about images, by the width of its vision tower and connector.

    --parts names those two, and --bits is the language model's. The float32 model describes each image, and each
    packed model is scored on the tokens of those descriptions.
    """
    from PIL import Image

    processor = AutoProcessor.from_pretrained(model, do_image_splitting=False)
    prompt = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    loaded, cases = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32), []
    for path in images:
        inputs = processor(text=prompt, images=[Image.open(path).convert("RGB")], return_tensors="pt")
        answer = loaded.generate(
            **inputs, max_new_tokens=new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        inputs.update(input_ids=answer.sequences[:, :-1], attention_mask=None)
        cases.append((inputs, torch.cat(answer.logits)))

    rows = [["vision tower and connector", "MiB", "KL divergence", "on the worst image"]]
    for width in widths:
        config = LowBitConfig(bits, overrides={part: {"bits": width} for part in parts})
        loaded, errors = AutoModelForImageTextToText.from_pretrained(model, quantization_config=config), []
        for inputs, expected in cases:
            logits = loaded(**inputs, logits_to_keep=len(expected)).logits
            errors.append(compare(logits, expected[None], inputs.input_ids[:, -len(expected) :]).kl_divergence)
        mean, size = sum(errors) / len(errors), summary(loaded).bytes / 2**20
        rows.append([f"{width} bits", f"{size:.0f}", f"{mean:.3f}", f"{max(errors):.3f}"])
    print(table(rows, figures_from=1))


def gguf(files: Sequence[str], *, text: str, windows: int = 2, compute_dtype: str = "auto") -> None:
    """A GGUF file opened with `hf_lowbit.load`, beside llama.cpp on the same file, in windows of 512 tokens."""
    for path in files:
        print(f"{path}\n{gguf_fidelity(path, text, windows, compute_dtype)}", flush=True)


def gguf_fidelity(path: str, text: str, count: int, compute_dtype: str) -> str:
    with PeakMemory() as memory:
        model = hf_lowbit.load(path, compute_dtype=compute_dtype)
    size, windows = (
        hf_lowbit.summary(model).bytes,
        read_windows(text, hf_lowbit.load_tokenizer(path), count),
    )
    ours, theirs = list(window_logits(model, windows)), list(open_gguf(path, windows.shape[1])[0](windows))
    folder, name = os.path.split(os.path.abspath(path))
    unpacked = AutoModelForCausalLM.from_pretrained(folder, gguf_file=name, dtype=torch.float32)
    exact = list(window_logits(unpacked, windows))
    quality = compare(ours, theirs, windows)
    our_error, their_error = (compare(logits, exact, windows).kl_divergence for logits in (ours, theirs))
    return (
        f"KL from llama.cpp {quality.kl_divergence:.4f} on {windows.numel()} tokens; from the file's weights in "
        f"float32 {our_error:.4f}, and {their_error:.4f} there; perplexity {quality.perplexity:.3f}, and "
        f"{quality.float_perplexity:.3f} there; {size / 2**20:.0f} MiB, {size / os.path.getsize(path):.3f}x the file; "
        f"loading peaks at {(memory.bytes - size) / 2**20:+.0f} MiB"
    )


REQUESTS = (
    "Explain {} to a child.",
    "What do people most often get wrong about {}?",
    "Write a short email to a colleague about {}.",
    "Give me three practical tips on {}, with a reason for each.",
    "Write a poem about {}.",
    "Ask me two quiz questions on {}, then answer them.",
)
TOPICS = (
    *("compound interest", "vaccines", "baking bread", "the Roman Empire", "sorting a list in Python"),
    *("learning Spanish", "black holes", "renting a flat", "long division", "training for a marathon"),
)


def chat_text(
    out: Path, *, model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", seed: int = 0, new_tokens: int = 160
) -> None:
    """Writes conversations to measure on.

    The writer should be another model than the one measured, which would find its own text too easy.
    """
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    writer = AutoModelForCausalLM.from_pretrained(model, quantization_config=LowBitConfig(bits=8))
    questions = [request.format(topic) for request, topic in itertools.product(REQUESTS, TOPICS)]
    torch.manual_seed(seed)
    chats = [[{"role": "user", "content": questions[index]}] for index in torch.randperm(len(questions))]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = writer.generate(**inputs, max_new_tokens=new_tokens, do_sample=True, temperature=0.7)
    answers = tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    finished = [[*chat, {"role": "assistant", "content": answer}] for chat, answer in zip(chats, answers, strict=True)]
    # One system message for all, since a text that repeats is too easy as well.
    out.write_text(tokenizer.apply_chat_template([*itertools.chain(*finished)], tokenize=False), "utf-8")


if __name__ == "__main__":
    common.main(__doc__, methods, kv_cache, images, gguf, chat_text)
